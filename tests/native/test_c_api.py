import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, compile_c, run, run_python

import vmmem

LIBRARY = Path(vmmem.library_path())
HEADER = Path(vmmem.include_dir()) / "vmmem.h"
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    "program",
    ["api.c", "stream_stress.c", "backend.c", "defaults.c", "tight_limits.c", "containers.cpp"],
)
def test_native_program(tmp_path, program):
    assert run(compile_c(program, tmp_path / "program")).stderr == ""


def test_the_library_exports_exactly_the_header():
    exported = run("nm", "-D", "--defined-only", "--format=posix", LIBRARY).stdout.splitlines()
    declared = re.findall(r"^\w[\w *]*?(vmmem_\w+)\(", HEADER.read_text(), re.MULTILINE)
    assert sorted(line.split()[0] for line in exported) == sorted(declared)
    dynamic = run("readelf", "-d", LIBRARY).stdout
    assert re.search(r"SONAME.*\[libvmmem\.so\.0\]", dynamic)
    assert "python" not in dynamic


@pytest.mark.parametrize("compiler", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")])
def test_the_header_stands_alone(compiler):
    assert run(*compiler, "-Wall", "-Wextra", "-pedantic", "-fsyntax-only", HEADER).stderr == ""


@pytest.mark.parametrize("source", ["python package", "cmake install"])
def test_the_example_builds_against_the_cmake_package(tmp_path, source):
    prefix = LIBRARY.parent
    if source == "cmake install":
        prefix = tmp_path / "prefix"
        run(CMAKE, "-S", ROOT, "-B", tmp_path / "library", f"-DCMAKE_INSTALL_PREFIX={prefix}")
        run(CMAKE, "--build", tmp_path / "library", "--target", "install", "--parallel", "2")
    run(CMAKE, "-S", ROOT / "examples/embed", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(CMAKE, "--build", tmp_path)
    assert run(tmp_path / "embed").stdout == "batch 4096 gave 1023; 0 blocks are live\n"


def test_python_shares_the_manager_of_a_host_s_earlier_copy(tmp_path):
    hosts_copy = shutil.copy(LIBRARY, tmp_path)
    program = f"""
import ctypes
host = ctypes.CDLL("{hosts_copy}")
host.vmmem_raw_alloc.restype = ctypes.c_void_p
ptr = host.vmmem_raw_alloc(1, 0, ctypes.c_size_t(100), ctypes.c_size_t(64), None)
import vmmem
print(vmmem.MemoryManager().get_allocator("cpu").owns(ptr), vmmem.library_path())
"""
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == f"True {hosts_copy}\n"


def test_a_host_loaded_later_shares_python_s_manager():
    run_python("""
        allocator = vmmem.NaiveAllocator("cpu")
        buffer = allocator.alloc(100)
        ctypes.CDLL("libvmmem.so.0").vmmem_raw_free(ctypes.c_void_p(buffer.data))
        assert allocator.stats().frees == 1
    """)
