"""`vmmem run --cuda` with vmmem's own arrays. tests/torch_cuda/test_run.py has it with PyTorch."""

import json
import os
import signal
import textwrap
from pathlib import Path

import pytest
from summaries import summaries
from support import MIB, command

from vmmem.lifetimes import load

pytestmark = [pytest.mark.cuda, pytest.mark.sim]


def run_code(code, *options, **variables):
    program = "import os, signal, sys, vmmem\nMIB = 2**20\n" + textwrap.dedent(code)
    return command("run", *options, "-c", program, env=os.environ | variables)


def figures(summary):
    return {name: (on.live, on.reserved, on.refused) for name, on in summary.devices.items()}


TWO_DEVICES = """
    kept = [vmmem.empty(6 * MIB, "uint8", device) for device in ("cuda:2", "cuda:1", "cpu")]
    vmmem.empty(2 * MIB, "uint8", "cuda:1")
    try:
        vmmem.empty(12 * MIB, "uint8", "cuda:1")
    except MemoryError:
        print("refused", flush=True)
"""


@pytest.mark.parametrize("ending", ["", "os._exit(0)", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_each_device_that_was_used_is_limited_and_reported(ending):
    options = "--cuda", "--limit", "16MiB", "--stats", "stats.jsonl", "--trace", "run.csv.gz"
    result = run_code(f"{TWO_DEVICES}\n    {ending}", *options)
    assert result.returncode == (-signal.SIGTERM if "kill" in ending else 0)
    (summary,) = summaries(result.stderr).values()
    assert (result.stdout, list(summary.devices)) == ("refused\n", ["cuda:2", "cuda:1"])
    assert figures(summary)["cuda:1"] == (8, 8, 1)

    last = json.loads(Path("stats.jsonl").read_text().splitlines()[-1])
    live = 6 * MIB if ending else 0
    assert (last["final"], last["cuda:1"]["live_bytes"], last["cuda:1"]["refusals"]) == (
        True,
        live,
        1,
    )
    assert last["cuda:2"].keys() == {"live_bytes", "idle_bytes", "reserved_bytes", "refusals"}

    traces = {path.name for path in Path().glob("run*")}
    assert traces == {"run.csv.gz", "run.cuda1.csv.gz", "run.cuda2.csv.gz"}
    buffers = [(buffer.size, buffer.alignment) for buffer in load("run.cuda1.csv.gz")]
    assert buffers == [(6 * MIB, 1), (2 * MIB, 1)]


@pytest.mark.parametrize(
    "options", [["--limit", "16MiB"], ["--cuda", "--limit", "auto", "--trace", "/dev/null"]]
)
def test_options_that_leave_the_devices_alone(options):
    result = run_code(TWO_DEVICES, *options)
    (summary,) = summaries(result.stderr).values()
    assert (result.stdout, result.returncode, os.listdir()) == ("", 0, [])
    assert len(summary.devices) == (2 if "--cuda" in options else 0)


def test_each_child_reports_its_own_devices():
    result = run_code(
        """
        def fork(work):
            if not (child := os.fork()):
                kept = work()
                os._exit(0)
            print(child, os.waitpid(child, 0)[1], flush=True)

        fork(lambda: vmmem.empty(4 * MIB, "uint8", "cuda:1"))
        kept = vmmem.empty(2 * MIB, "uint8", "cuda:0")
        fork(lambda: vmmem.empty(MIB))
        """,
        *("--cuda", "--trace", "run.csv"),
    )
    (before, status), (after, later_status) = map(str.split, result.stdout.splitlines())
    found = {pid: figures(summary) for pid, summary in summaries(result.stderr).items()}
    assert (status, later_status) == ("0", "0")
    assert (found.pop(int(before)), found.pop(int(after))) == ({"cuda:1": (4, 4, 0)}, {})
    assert list(found.values()) == [{"cuda:0": (2, 2, 0)}]
    assert {path.name for path in Path().glob("*cuda*")} == {
        "run.cuda0.csv",
        f"run.{before}.cuda1.csv",
    }


def test_a_program_that_uses_no_device_does_not_load_the_driver():
    result = run_code(
        'vmmem.empty(MIB); print("libcuda" in open("/proc/self/maps").read())', "--cuda"
    )
    (summary,) = summaries(result.stderr).values()
    assert (result.stdout, summary.devices) == ("False\n", {})
    assert summary.hosts.endswith("torch on CUDA not imported, cupy not imported")


@pytest.mark.peers
def test_a_pytorch_without_cuda_runs_as_it_would_have():
    result = run_code("import torch; print(torch.ones(MIB).sum().item() == MIB)", "--cuda")
    assert (result.stdout, result.returncode) == ("True\n", 0)
    assert "torch on CUDA is not hooked" in result.stderr
    assert "torch hooked" in result.stderr
