import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, run

SMOKE_TEST = """
import os, vmmem, numpy
assert vmmem.__file__.startswith(os.getcwd()) and vmmem.library_path().startswith(os.getcwd())
assert os.path.exists(os.path.join(vmmem.include_dir(), "vmmem.h"))
print(numpy.from_dlpack(vmmem.array([1, 2])).sum())
"""


def run_without_our_install(code, folder):
    """With -S the dependencies can be imported, but an editable install's hook does not run."""
    prelude = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})\n"
    command = [sys.executable, "-S", "-c", prelude + code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def install_and_try(requirement, folder):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, requirement)
    result = run_without_our_install(SMOKE_TEST, folder)
    assert (result.stdout, result.stderr) == ("3\n", "")


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".git", ".venv", "build", "dist", "__pycache__", ".*_cache")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)


def test_a_wheel_built_from_the_sdist(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").glob("vmmem-*-cp311-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"vmmem/py.typed", "vmmem/native/_ext.pyi"} <= set(names)
    assert [name for name in names if name.endswith((".c", ".cpp", ".h", ".hpp"))] == [
        "vmmem/integrations/torch/shim.cpp",
        "vmmem/native/include/vmmem.h",
        "vmmem/native/include/vmmem.hpp",
    ]
    assert not [name for name in names if "libcuda" in name]
    install_and_try(wheel, tmp_path / "site")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_install_from_git(checkout, tmp_path):
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "test")
    install_and_try(f"git+file://{checkout}", tmp_path / "site")


def test_an_unbuilt_checkout_says_what_to_run(checkout):
    message = run_without_our_install("import vmmem", checkout).stderr
    assert "ImportError" in message
    assert "pip install -e ." in message
