"""The report, in a real browser. It needs Chromium and its driver on the path."""

import importlib
import os
import shutil

import pytest
from support import MIB

import vmmem
from vmmem import cli
from vmmem.lifetimes import Lifetime, Lifetimes
from vmmem.lifetimes.stacks import NATIVE_THREAD, Frame
from vmmem.lifetimes.table import Coverage

pytestmark = pytest.mark.peers

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- $data &amp;'
YEAR_2100 = 4_102_444_800
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1200,1400"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
COLOURED_SHARE = """
const canvas = document.getElementById(arguments[0]);
const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
let coloured = 0;
for (let i = 0; i < data.length; i += 4) coloured += Math.abs(data[i] - data[i + 2]) > 40;
return coloured / (data.length / 4);
"""


@pytest.fixture(scope="module")
def webdriver():
    return importlib.import_module("selenium.webdriver")


@pytest.fixture(scope="module")
def chromium(webdriver):
    options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
    assert driver, "install chromium and chromium-driver"
    options.binary_location = shutil.which("chromium") or ""
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(chromium, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def show(buffers, name="trace.csv"):
        Lifetimes.of(buffers).save(tmp_path / name)
        assert cli.main(["report", name]) == 0
        chromium.get((tmp_path / "report.html").as_uri())
        return lambda selector: chromium.find_element("css selector", selector)

    yield show
    assert chromium.get_log("browser") == []
    assert chromium.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def texts(chromium):
    """The visible text of each element that matches a selector, with single spaces."""
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
    return lambda selector: [" ".join(t.split()) for t in chromium.execute_script(script, selector)]


@pytest.fixture
def training(tmp_path):
    (tmp_path / "app.py").write_text("kept = load()\nout = model(x)\ntrain()\n")
    load, model, train = (Frame(str(tmp_path / "app.py"), line, "f") for line in (1, 2, 3))
    call, linear = (Frame("/env/site-packages/nn.py", 9, name) for name in ("call", "linear"))
    rows = [
        (0, 7, 3 * MIB, (load,), ""),
        (1, 4, 4 * MIB, (linear, call, model, train), "forward/dense"),
        (2, 5, MIB, (model, train), "forward"),
        (3, 6, 2 * MIB, (Frame(NATIVE_THREAD, 0, "worker"),), ""),
    ]
    return [
        Lifetime(
            *(lower, lower, upper, size),
            label=label,
            stack=stack,
            freed=upper < 7,
            lower_time=YEAR_2100 + lower,
            upper_time=YEAR_2100 + upper,
        )
        for lower, upper, size, stack, label in rows
    ]


def test_lines_are_shown_for_the_peak_the_end_and_a_picked_moment(
    webdriver, chromium, show, texts, training
):
    find = show(training)
    assert texts("#lines tbody tr") == [
        "5.0 MiB 50.0% 2 app.py:2 in f out = model(x) forward/dense, forward",
        "3.0 MiB 30.0% 1 app.py:1 in f kept = load()",
        "2.0 MiB 20.0% 1 native thread worker",
    ]
    assert texts("#by-label tbody tr")[1] == "4.0 MiB 40.0% forward/dense"
    assert find("#by-label").is_displayed()
    find("#pick-end").click()
    assert texts("#lines tr") == texts("#end-lines tr")
    assert texts("#lines tbody tr") == ["3.0 MiB 100.0% 1 app.py:1 in f kept = load()"]

    pointer = webdriver.ActionChains(chromium, duration=0)
    pointer.move_to_element_with_offset(find("#timeline"), 100, 0).click().perform()
    assert find("#moment").text == "Live at step 4: 6.0 MiB in 3 blocks"
    assert find("#moment-time").text == "4.000 s in, 2100-01-01 00:00:04.000 UTC"
    for keys, heading in [
        (webdriver.Keys.ARROW_RIGHT, "Live at step 5: 5.0 MiB in 2 blocks"),
        (webdriver.Keys.HOME + webdriver.Keys.ARROW_LEFT, "Live at step 0: 3.0 MiB in 1 block"),
        ("+p", "Live at the peak: 10.0 MiB in 4 blocks"),
    ]:
        find("#timeline").send_keys(keys)
        assert find("#moment").text == heading


def test_a_line_opens_to_show_the_library_frames_beneath_it(show, texts, training):
    find = show(training)
    find("#lines button").click()
    find("#lines summary").click()
    assert texts("#lines .beneath") == [
        "4.0 MiB 40.0% 1 nn.py:9 in linear from nn.py:9 in call forward/dense",
        "1.0 MiB 10.0% 1 (the line itself) forward",
    ]


def test_the_flame_graph_switches_frames_and_zooms(webdriver, chromium, show, texts, training):
    def cells():
        return [text.split(" · ")[0] for text in texts("#flame button")]

    find, keys = show(training), webdriver.Keys
    own = ["all", "app.py:3 in f", "app.py:1 in f", "native thread worker", "app.py:2 in f"]
    assert cells() == own
    widths = [find(f"#flame :nth-child({n})").rect["width"] for n in (1, 2, 3)]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 0.5, 0.3], abs=0.01)
    find("#label-frames").click()
    assert cells() == ["all", "(no label)", "forward", "dense"]
    find("#all-frames").click()
    assert cells() == [*own, "nn.py:9 in call", "nn.py:9 in linear"]

    find("#flame :nth-child(3)").click()
    assert cells() == ["all", "app.py:1 in f"]
    assert find("#flame :nth-child(2)").rect["width"] == widths[0]
    moves = keys.ESCAPE, keys.ARROW_DOWN, keys.ARROW_RIGHT, keys.ARROW_RIGHT, keys.ENTER
    webdriver.ActionChains(chromium, duration=0).send_keys(*moves).perform()
    assert cells() == ["all", "native thread worker"]


def test_the_peak_and_the_end_can_be_read_without_javascript(chromium, show, training):
    chromium.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
    try:
        find = show(training)
    finally:
        chromium.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
    assert not find("#timeline").is_displayed()
    assert find("#peak-lines tbody tr").text.startswith("5.0 MiB 50.0% 2 app.py:2 in f out = ")
    assert find("#end-lines tbody tr").text == "3.0 MiB 100.0% 1 app.py:1 in f kept = load()"


def test_a_killed_run_with_a_huge_buffer_and_events_left_out(webdriver, show, texts):
    buffers = [("early", 1, 2**62 + 1, 7), ("huge", 5, 9, 2**60), ("late", 2**62, 2**62 + 3, 1)]
    find = show(Lifetimes(buffers)._with(coverage=Coverage(900, 1000, ended=False)))
    (warning,) = texts(".warning")
    assert "unfinished" in warning
    assert "missed 900 allocations and frees before step 1,000" in warning
    assert not find("#map").is_displayed()
    assert "the replay failed" in find(".note").text
    find("#timeline").send_keys(webdriver.Keys.HOME, webdriver.Keys.ARROW_RIGHT * 2)
    assert find("#moment").text == f"Live at step {2**62 + 1:,}: 1 B in 1 block"


def test_frames_and_source_stay_text(chromium, show, texts, tmp_path):
    (tmp_path / "<b>.py").write_text(f"# {HOSTILE}\u202e", "utf-8")
    library = Frame(f"/site-packages/{HOSTILE}\udc80", 1, HOSTILE)
    find = show([Lifetime("a", 0, 1, 1, stack=(library, Frame(f"{tmp_path}/<b>.py", 1, HOSTILE)))])
    find("#all-frames").click()
    find("#lines button").click()
    assert texts("#lines tbody tr") == [
        f"1 B 100.0% 1 <b>.py:1 in {HOSTILE} # {HOSTILE}\\u202e",
        f"1 B 100.0% 1 {HOSTILE}\\udc80:1 in {HOSTILE}",
    ]
    assert texts("#flame button")[-1] == f"{HOSTILE}\\udc80:1 in {HOSTILE} · 1 B"
    assert chromium.find_elements("css selector", "img, b") == []


def test_ids_and_labels_stay_text(webdriver, chromium, show):
    find = show(
        [Lifetime(HOSTILE, 0, 9, 8 * MIB, label=HOSTILE), Lifetime("b", 3, 4, MIB)], "<b>.csv"
    )
    assert chromium.title == find("h1").text == "<b>.csv"
    assert find("#peak-live").text == "9.0 MiB"
    assert find("#largest tbody tr").text == f"8.0 MiB 88.9% {HOSTILE} {HOSTILE} 0 to 9"
    webdriver.ActionChains(chromium, duration=0).move_to_element(find("#map")).perform()
    assert find("#tip").text.splitlines()[:3] == [
        f"id {HOSTILE}",
        HOSTILE,
        "8 MiB (8,388,608 bytes)",
    ]
    assert chromium.find_elements("css selector", "img, b") == []


def test_sixty_thousand_buffers_can_be_zoomed_into(webdriver, chromium, show):
    find = show([(i, i, i + 1 + i % 40, 20_000 + i % 977 * 100) for i in range(60_000)])
    assert all(
        chromium.execute_script(COLOURED_SHARE, chart) > 0.3 for chart in ("timeline", "map")
    )

    def steps_in_view():
        pointer = webdriver.ActionChains(chromium, duration=0)
        for side in -400, 400:
            pointer.move_to_element_with_offset(find("#timeline"), side, 0).perform()
            yield int(find("#tip").text.split()[1].replace(",", ""))

    whole = list(steps_in_view())
    webdriver.ActionChains(chromium, duration=0).drag_and_drop_by_offset(
        find("#map"), 20, 0
    ).perform()
    first, last = steps_in_view()
    assert whole[0] < first < last < first + 1500 < whole[1]
    find("#reset").click()
    assert list(steps_in_view()) == whole
    find("#to-peak").click()
    first, last = steps_in_view()
    assert 0 < last - first < 300


def test_a_plan_is_shown_with_its_own_offsets(chromium, show):
    find = show(vmmem.planning.plan([("a", 0, 2, 100), ("b", 1, 3, 50, 1, 1000)]).buffers)
    assert "the plan's own offsets" in find(".note").text
    assert "Peak reserved\n1.0 KiB" in find("dl").text


@pytest.mark.parametrize("buffers", [[], [("nothing", 0, 1, 0)]])
def test_a_trace_with_no_bytes(show, buffers):
    assert show(buffers)("#peak-live").text == "0 B"
