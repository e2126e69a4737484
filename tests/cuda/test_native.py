import re
import shutil
import sys
from pathlib import Path

import pytest
import simulator
from support import ROOT, TESTS, compile_c, run

import vmmem

WIDE = r"\*|size_t|long long|u64|cuuint64_t|CUdeviceptr|CUcontext|CUstream\b|CUevent|Handle\b"


def widths(parameters):
    return [8 if re.search(WIDE, p) else 1 if "char" in p else 4 for p in parameters.split(",")]


@pytest.mark.sim
def test_our_cuda_declarations_match_the_real_header(tmp_path):
    headers = simulator.cuda_include_dir()
    includes = "-isystem", headers, f"-I{ROOT}/vmmem/native"
    rows = run(compile_c("cuda_layout.c", tmp_path / "layout", *includes, link=False)).stdout
    header = run("cc", "-E", "-P", headers / "cuda.h").stdout
    assert len(rows.splitlines()) > 30
    for theirs, ours, parameters in (row.split("|") for row in rows.splitlines()):
        assert ours == theirs
        declared = re.search(rf"CUresult {ours}\(([^)]*)\)", header)[1]
        assert widths(parameters) == widths(declared), ours


@pytest.mark.sim
@pytest.mark.parametrize("source", ["graphs.c", "stream_flags.c", "shared.c"])
def test_a_c_program_beside_the_driver(tmp_path, source):
    driver_flags = "-isystem", simulator.cuda_include_dir(), simulator.LIBRARY
    assert run(compile_c(source, tmp_path / "program", *driver_flags)).stderr == ""


@pytest.mark.peers
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_thrust_accepts_the_allocator(tmp_path):
    library, program = Path(vmmem.library_path()), tmp_path / "sort"
    run(
        *("nvcc", f"-I{vmmem.include_dir()}", TESTS / "native/thrust_sort.cu", "-o", program),
        *("-Xlinker", f"{library},-rpath,{library.parent}"),
    )
    if simulator.ON_GPU:
        run(program)
    assert program.exists()


@pytest.mark.sim
def test_the_gpu_benchmark_runs_but_gives_no_simulated_timings():
    output = run(sys.executable, ROOT / "benchmarks/bench_gpu.py", "--dry-run").stdout
    assert re.search(r"ran vmmem, cuMemAlloc\b", output)
    assert " us" not in output


@pytest.mark.peers
def test_the_upload_example():
    output = run(sys.executable, ROOT / "examples/cuda_upload.py").stdout
    assert "every sum is 1240\n" in output
    assert int(re.search(r"pinned: 16 blocks from (\d+) MiB", output)[1]) <= 12
