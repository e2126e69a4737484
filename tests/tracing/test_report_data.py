"""What the page holds, read without a browser, and checked against plain sums."""

import itertools
import json
import random
import re
from collections import Counter

import pytest

from vmmem import tracing
from vmmem.lifetimes import Lifetime, Lifetimes
from vmmem.lifetimes.stacks import Frame
from vmmem.lifetimes.table import Coverage
from vmmem.tracing.reporting import holders, layout, sampling

LIBRARY = "/env/site-packages/library.py"


@pytest.fixture
def page_of(tmp_path):
    def page_of(buffers):
        tracing.report(buffers, tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text("utf-8")
        return page, json.loads(re.search('type="application/json">(.*?)</script>', page)[1])

    return page_of


def random_buffers(seed, count=500):
    rng = random.Random(seed)
    for name in range(count):
        lower = rng.randrange(1000)
        upper = min(lower + 1 + int(rng.expovariate(1 / 80)), 1000)
        stack = Frame(LIBRARY, rng.randrange(9), "f"), Frame("app.py", rng.randrange(1, 9), "g")
        yield Lifetime(
            *(name, 3 * lower, 3 * upper, rng.choice([0, 64, rng.randrange(10**5)])),
            label=f"layer {rng.randrange(20)}",
            stack=stack,
            freed=upper < 1000 or rng.random() < 0.2,
        )


def true_lines(buffers, step):
    sums = Counter()
    for buffer in buffers:
        if buffer.lower <= step and (step < buffer.upper or not buffer.freed):
            name = f"app.py:{buffer.stack[1].line} in g"
            sums.update({(name, "bytes"): buffer.size, (name, "blocks"): 1})
    return sums


def offered_lines(data):
    """Each offered step with its sums by line, added up as the page's script does."""
    changes, sums = data["changes"], Counter()
    rows = zip(changes["holder"], changes["bytes"], changes["blocks"], strict=True)
    for point, count in zip(data["offered"], changes["count"], strict=True):
        for holder, nbytes, blocks in itertools.islice(rows, count):
            stack = data["holders"]["stack"][holder]
            name = data["frames"][data["stacks"][stack][data["lineDepths"][stack]]]["name"]
            sums.update({(name, "bytes"): int(nbytes), (name, "blocks"): blocks})
        yield data["points"]["step"][point], sums.copy()


def test_every_moment_of_a_short_trace_is_offered_and_exact(page_of):
    buffers = list(random_buffers(0, 200))
    page, data = page_of(buffers)
    steps = {step for buffer in buffers for step in (buffer.lower, buffer.upper)}
    assert dict(offered_lines(data)) == {step: true_lines(buffers, step) for step in steps}
    assert "a pick snaps" not in page


@pytest.mark.parametrize("seed", range(3))
def test_a_long_trace_loses_moments_but_no_bytes(page_of, monkeypatch, seed):
    monkeypatch.setattr(sampling, "MOST_MOMENTS_DRAWN", 300)
    monkeypatch.setattr(sampling, "MOST_CHANGES", 300)
    monkeypatch.setattr(holders, "MOST_LABELS", 5)
    monkeypatch.setattr(holders, "MOST_STACK_FRAMES", 40)
    monkeypatch.setattr(layout, "MOST_BLOCKS_DRAWN", 50)
    table = Lifetimes(random_buffers(seed))
    page, data = page_of(table)
    offered, buffers = dict(offered_lines(data)), list(table)
    assert offered == {step: true_lines(buffers, step) for step in offered}
    assert 20 < len(offered) < 100
    assert f"a pick snaps to one of {len(offered)} moments" in page
    assert {data["peak"], len(data["points"]["step"]) - 1} <= set(data["offered"])
    assert data["points"]["live"][data["peak"]] == table.peak_live_bytes
    assert data["labels"][6:] == ["(other labels)"]
    assert (len(data["stacks"]), len(data["blocks"]["id"])) == (20 + 8, 50)


def test_blocks_that_were_never_freed_stay_live(page_of):
    kept = [Lifetime(n, n, 3, 2**22, label="kept", freed=False) for n in range(3)]
    page, data = page_of(kept)
    assert data["points"]["live"] == [2**22, 2**23, 3 * 2**22, 3 * 2**22]
    assert data["points"]["reserved"][-1] >= 3 * 2**22
    assert re.search(r'"end-lines".*<td>12.0 MiB</td><td>100.0%</td><td>3</td><td>kept</td>', page)


def test_of_the_moments_that_lack_events_only_the_peak_is_offered(page_of):
    buffers = [("a", 1, 50, 5), ("peak", 7, 20, 90), ("b", 40, 60, 1), ("c", 45, 46, 1)]
    _, data = page_of(Lifetimes(buffers)._with(coverage=Coverage(30, 44)))
    assert [data["points"]["step"][point] for point in data["offered"]] == [7, 45, 46, 50, 60]


def test_a_trace_that_cannot_be_replayed_loses_only_its_map(page_of):
    stack = (Frame("app.py", 7, "grow"),)
    page, data = page_of([Lifetime("huge", 0, 2, 2**60 + 1, stack=stack), ("small", 1, 3, 3)])
    assert "the replay failed: there was no room for buffer huge" in page
    assert re.search(r'"peak-lines".*<td>app.py:7 in grow</td>', page)
    assert dict(offered_lines(data))[1]["app.py:7 in grow", "bytes"] == 2**60 + 1
