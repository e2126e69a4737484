"""Measures traces with stacks beside Memray: what they show, and what they cost."""

import argparse
import collections
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import NamedTuple

import report
from builds import release_build

import vmmem
from vmmem.sizes import parse_size

PROGRAMS = Path(__file__).resolve().with_name("recorded_programs")
MIB = 2**20
EVENTS = 10_000_000

VMMEM = sys.executable, "-m", "vmmem"
TRACE, CAPTURE = "trace.csv", "memray.bin"
WITH_STACKS = (*VMMEM, "run", "--trace", TRACE, "--stacks")
MEMRAY = sys.executable, "-m", "memray", "run", "--quiet", "--force", "-o", CAPTURE
LAUNCHERS = {
    "Python": (sys.executable,),
    "vmmem run": (*VMMEM, "run"),
    "--stacks": WITH_STACKS,
    "Memray": MEMRAY,
}


class Run(NamedTuple):
    output: str
    seconds: float
    peak_mib: float


def run(*command: object) -> Run:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"error: {command} failed:\n{errors.read()}")
        return Run(output.read(), time.perf_counter() - start, usage.ru_maxrss / 1024)


def lines_in_our_report(script: Path) -> dict[int, int]:
    """The bytes of the three lines that lead the report of the peak."""
    run(*WITH_STACKS, script)
    text = run(*VMMEM, "report", TRACE, "--text", "--at", "peak", "--lines", 3).output
    rows = re.findall(rf"^ *([\d.,]+ \w+) +[\d.]+% .*{script.name}:(\d+)", text, re.MULTILINE)
    return {int(line): parse_size(size.replace(",", "")) for size, line in rows}


def lines_in_memray(script: Path) -> dict[int, int]:
    run(*MEMRAY, script)
    capture = importlib.import_module("memray").FileReader(CAPTURE)
    held = collections.Counter[int]()
    for record in capture.get_high_watermark_allocation_records():
        own = (line for _, file, line in record.stack_trace() if file == str(script))
        held[next(own, 0)] += record.size
    return held


def lines(targets: report.Targets, _rounds: int) -> None:
    script = PROGRAMS / "three_lines.py"
    causes = {
        number: text.partition("# holds: ")[2]
        for number, text in enumerate(script.read_text().splitlines(), 1)
        if "# holds: " in text
    }
    ours, theirs = lines_in_our_report(script), lines_in_memray(script)
    rows = [
        [cause, *(f"{held.get(line, 0) / MIB:.1f}" for held in (ours, theirs))]
        for line, cause in causes.items()
    ]
    report.table("MiB that each line holds at the peak", ("line", "vmmem", "Memray"), rows)
    targets.at_least("expected lines among the report's first three", len(ours.keys() & causes), 3)
    error = max(abs(ours.get(line, 0) / theirs[line] - 1) for line in causes)
    targets.at_most("the largest difference from Memray's sizes, in %", 100 * error, 10)


def time_loop(launcher: str, loop: str) -> report.Figures:
    script = PROGRAMS / "model_loops.py"
    result = run(*LAUNCHERS[launcher], script, loop)
    figures = json.loads(result.output.splitlines()[-1])
    if figures["memray"] != (launcher == "Memray"):
        raise RuntimeError(f"the wrong profiler ran under {launcher}")
    if launcher == "--stacks":
        files = {frame.file for stack in vmmem.tracing.load(TRACE).stacks for frame in stack}
        if str(script) not in files:
            raise RuntimeError("the trace has no stacks")
    return {"loop": figures["seconds"], "process": result.seconds}


def loops(targets: report.Targets, rounds: int) -> None:
    results = {
        loop: report.median_figures(
            report.alternate({name: partial(time_loop, name, loop) for name in LAUNCHERS}, rounds)
        )
        for loop in ("transformer", "tiny layers", "generate")
    }
    title = "Seconds for the warm loop, and for the whole process with its imports and its saving"
    report.show(title, "{loop:.2f}, {process:.1f}", results)
    for loop, row in results.items():
        for figure in "loop", "process":
            ratio = row["--stacks"][figure] / row["Memray"][figure]
            targets.at_most(f"{loop}, the {figure}: time over Memray's", ratio, 1)


def events(targets: report.Targets, _rounds: int) -> None:
    program = PROGRAMS / "many_events.py", EVENTS
    # The default would keep only four million buffers, and so give the report less to do.
    recorded = run(*WITH_STACKS, "--trace-memory", "1GiB", *program)
    plain = run(*LAUNCHERS["vmmem run"], *program)
    page, text = (run(*VMMEM, "report", TRACE, *options) for options in ((), ("--text",)))
    runs = {
        "the program alone": plain._replace(peak_mib=float(plain.output)),
        "recorded: the program's RSS": recorded._replace(peak_mib=float(recorded.output)),
        "recorded: that of saving, if larger": recorded,
        "vmmem report": page,
        "vmmem report --text": text,
    }
    rows = [[name, f"{r.seconds:.1f}", f"{r.peak_mib:.0f}"] for name, r in runs.items()]
    report.table(f"{EVENTS:,} allocations and frees", ("work", "seconds", "peak RSS, MiB"), rows)
    print(f"  The trace has {os.path.getsize(TRACE) / MIB:.0f} MiB.")
    if 2 * len(vmmem.tracing.load(TRACE)) < EVENTS:
        raise RuntimeError("the trace lacks some of the events")
    extra = float(recorded.output) - float(plain.output)
    targets.at_most("ten million events: extra MiB of RSS", extra, 64)
    targets.at_most("ten million events: seconds for a report", page.seconds, 30)


def calls(targets: report.Targets, _rounds: int) -> None:
    count = 20_000

    def nanoseconds(pool: vmmem.Allocator) -> float:
        scope = {"empty": vmmem.empty, "pool": pool}
        return 1e9 / count * timeit.timeit("empty(64, allocator=pool)", globals=scope, number=count)

    def recorded(pool: vmmem.Allocator, stacks: bool) -> float:
        with vmmem.tracing.record(pool, stacks=stacks):
            return nanoseconds(pool)

    never, pool = vmmem.PooledAllocator("cpu"), vmmem.PooledAllocator("cpu")
    timers = {
        "never recorded": partial(nanoseconds, never),
        "recorded": partial(recorded, pool, False),
        "recorded with stacks": partial(recorded, pool, True),
        "afterwards": partial(nanoseconds, pool),
    }
    times = report.medians(timers, 51)
    rows = [[name, f"{ns:.0f}"] for name, ns in times.items()]
    report.table("vmmem.empty, made and dropped", ("pool", "ns"), rows)
    ratio = times["afterwards"] / times["never recorded"]
    targets.at_most("after a recording: time over that of a pool never recorded", ratio, 1.05)


# A child's peak RSS starts at its parent's, so `events` comes before anything large is loaded here.
PARTS = {part.__name__: part for part in (events, calls, lines, loops)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=5, help="for the loops")
    args, targets = parser.parse_args(), report.Targets()
    release_build()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, part in PARTS.items():
            if name in (args.only or PARTS):
                part(targets, args.rounds)
    targets.show()


if __name__ == "__main__":
    main()
