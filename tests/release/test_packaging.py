import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from support import ROOT, compile_c, copy_checkout, run

SMOKE_TEST = """
import ctypes, os, vmmem, numpy
assert vmmem.__file__.startswith(os.getcwd()) and vmmem.library_path().startswith(os.getcwd())
assert os.path.exists(os.path.join(vmmem.include_dir(), "vmmem.h"))
assertions_enabled = ctypes.CDLL(vmmem.library_path()).vmmem_assertions_enabled
assertions_enabled.restype = ctypes.c_bool
print(numpy.from_dlpack(vmmem.array([1, 2])).sum(), assertions_enabled())
"""


def run_without_our_install(code, folder):
    """With -S the dependencies can be imported, but an editable install's hook does not run."""
    prelude = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})\n"
    command = [sys.executable, "-S", "-c", prelude + code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def install_and_try(requirement, folder, assertions):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, requirement)
    result = run_without_our_install(SMOKE_TEST, folder)
    assert (result.stdout, result.stderr) == (f"3 {assertions}\n", "")


def preload_into_a_c_program(library, folder):
    """The program fails unless the pool serves its large blocks. It gets no other variable."""
    flags = "-O0", "-fno-builtin", "-fPIC"
    program = compile_c("malloc_contracts.c", folder / "program", *flags, link=False)
    launcher = "env", "-i", f"LD_PRELOAD={library}"
    assert run(*launcher, program, "every_function").stderr == ""
    loaded = run(*launcher, "LD_TRACE_LOADED_OBJECTS=1", program).stdout
    assert f"libvmmem.so.0 => {library.parent}/libvmmem.so.0" in loaded
    assert "libpython" not in loaded


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("VMMEM_ASSERTIONS", raising=False)
    return copy_checkout(tmp_path / "checkout")


def test_a_wheel_built_from_the_sdist_is_a_release(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").glob("vmmem-*-cp311-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"vmmem/py.typed", "vmmem/native/_ext.pyi"} <= set(names)
    compiled_later = (checkout / "vmmem/integrations/torch").rglob("*")
    sources = ".c", ".cpp", ".h", ".hpp"
    assert sorted(name for name in names if name.endswith(sources)) == [
        *sorted(str(p.relative_to(checkout)) for p in compiled_later if p.suffix in sources),
        "vmmem/native/include/vmmem.h",
        "vmmem/native/include/vmmem.hpp",
    ]
    assert not [name for name in names if "libcuda" in name]
    assert not [name for name in names if name.startswith("vmmem/native/preload/")]
    install_and_try(wheel, tmp_path / "site", assertions=False)
    preload_into_a_c_program(tmp_path / "site/vmmem/native/libvmmem_malloc.so", tmp_path)


def test_the_cmake_install_can_be_preloaded(tmp_path):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    # Without optimisation, the build takes a fraction of the time.
    run(cmake, "-S", ROOT, "-B", tmp_path / "build", "-DCMAKE_BUILD_TYPE=None")
    run(cmake, "--build", tmp_path / "build", "--parallel", "2")
    run(cmake, "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    shutil.rmtree(tmp_path / "build")
    (library,) = (tmp_path / "prefix").rglob("libvmmem_malloc.so")
    preload_into_a_c_program(library, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_install_from_git_with_assertions(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("VMMEM_ASSERTIONS", "ON")
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "test")
    install_and_try(f"git+file://{checkout}", tmp_path / "site", assertions=True)


def test_an_unbuilt_checkout_says_what_to_run(checkout):
    message = run_without_our_install("import vmmem", checkout).stderr
    assert "ImportError" in message
    assert "pip install -e ." in message
