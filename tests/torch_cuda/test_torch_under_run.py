"""`vmmem run --cuda` with programs that know nothing of vmmem."""

import os
import textwrap

import pytest
import simulator
import stand_ins
from summaries import summaries
from support import MIB, TESTS, command

from vmmem.lifetimes import load


def run_program(folder, code, *options, variables=None):
    (folder / "program.py").write_text(textwrap.dedent(code))
    variables = variables or os.environ | stand_ins.environment()
    variables |= {"PYTHONPATH": str(TESTS)}
    result = command("run", "--cuda", *options, "program.py", cwd=folder, env=variables)
    assert result.returncode == 0, result.stderr
    return result


def test_a_program_is_hooked_limited_and_recorded(tmp_path):
    result = run_program(
        tmp_path,
        """
        import os, torch

        MIB = 2**20
        model = torch.nn.Linear(1024, 1024).cuda()
        model(torch.zeros(8, 1024, device="cuda")).sum().backward()
        kept = torch.zeros(100 * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() > 100 * MIB
        try:
            torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("refused")

        graph, source = torch.cuda.CUDAGraph(), torch.arange(8).cuda()
        with torch.cuda.graph(graph):
            result = source.clone().clone()
        graph.replay()
        print(result.cpu().sum().item(), os.getpid())
        """,
        *("--limit", "512MiB", "--trace", "run.csv", "--stacks"),
    )
    refused, total, pid = result.stdout.split()
    summary = summaries(result.stderr)[int(pid)]
    assert (refused, total, list(summary.devices)) == ("refused", "28", ["cuda:0"])
    assert "torch hooked" in summary.hosts
    assert "torch on CUDA hooked" in summary.hosts
    device = summary.devices["cuda:0"]
    assert (108 <= device.live <= device.reserved <= 512, device.refused) == (True, 1)
    stacks = {buffer.size: buffer.stack for buffer in load(tmp_path / "run.cuda0.csv")}
    assert stacks[100 * MIB][0][1:] == (7, "<module>")
    assert stacks[4 * MIB][0].file == "<native thread>"  # autograd's, which made the gradient


@pytest.mark.sim
def test_each_rank_opens_only_its_own_device(tmp_path):
    result = run_program(
        tmp_path,
        """
        import ctypes, multiprocessing, os
        import simulator

        with simulator.counting_calls() as calls:
            import torch

            torch.ones(2**20).sum()
        assert not calls and not torch.cuda.is_initialized(), calls

        def work(rank):
            torch.cuda.set_device(rank)
            torch.zeros(rank * 2**20, device="cuda")
            flags, active, opened = ctypes.c_uint(), ctypes.c_int(), []
            for device in range(3):
                simulator.library().cuDevicePrimaryCtxGetState(
                    device, ctypes.byref(flags), ctypes.byref(active)
                )
                opened += [device] * active.value
            print(os.getpid(), rank, *opened, flush=True)

        if __name__ == "__main__":
            for rank, method in (1, "fork"), (2, "spawn"):
                process = multiprocessing.get_context(method).Process(target=work, args=[rank])
                process.start()
                process.join()
                assert process.exitcode == 0
            print(os.getpid())
        """,
    )
    *ranks, (first,) = ([int(word) for word in line.split()] for line in result.stdout.splitlines())
    found = summaries(result.stderr)
    assert (len(ranks), found[first].devices) == (2, {})
    for pid, rank, *opened in ranks:
        assert opened == [rank]
        assert {name: on.live for name, on in found[pid].devices.items()} == {
            f"cuda:{rank}": 4 * rank
        }


def test_a_program_may_hide_the_devices_after_its_imports(tmp_path):
    """On the simulated driver, this is a machine that has no driver at all."""
    variables = dict(os.environ)
    if not simulator.ON_GPU:
        del variables["LD_LIBRARY_PATH"]
    result = run_program(
        tmp_path,
        """
        import os, torch

        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        print(device, torch.ones(5, device=device).sum().item())
        """,
        variables=variables,
    )
    assert result.stdout == "cpu 5.0\n"
    assert not any(summary.devices for summary in summaries(result.stderr).values())
