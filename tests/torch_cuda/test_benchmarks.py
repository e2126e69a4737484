"""The benchmarks that use PyTorch's CUDA build."""

import os
import sys

import pytest
import stand_ins
import torch
import torch_allocators
from fresh_process import in_fresh_process
from support import ROOT, run

pytestmark = pytest.mark.sim


def test_the_gpu_benchmark_runs_the_models_but_gives_no_simulated_timings():
    script = ROOT / "benchmarks/bench_gpu.py"
    result = run(sys.executable, script, "--dry-run", "--only=models", env=stand_ins.environment())
    assert result.stdout.splitlines() == [
        f"Simulated device 0: ran PyTorch with vmmem, default, expandable on a {work}{streams}"
        for work in ("training step", "generated token")
        for streams in ("", ", two streams")
    ]


@in_fresh_process
def test_a_benchmark_notices_that_another_allocator_serves_it():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch.cuda.init()
    with pytest.raises(RuntimeError, match="default was asked for, but expandable served"):
        torch_allocators.use("default")
