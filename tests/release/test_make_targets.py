"""The Makefile: which build each target gets, and the GPU targets with no package index."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from builds import has_assertions
from support import ROOT, copy_checkout, run

import vmmem

# What an offline machine need not have. Files named *.pth would bring in our editable install.
NOT_OFFLINE = re.compile(
    r"pip|.*vmmem|.*tvm|onnx|hypothesis|_hypothesis|(pytest_)?xdist|safetensors|.*\.pth$"
)

# Stands in for an environment's Python. When it is asked to run, it prints which build it has.
RECORDING_PYTHON = """#!/bin/sh
case "$*" in
*--editable*) echo "$VMMEM_ASSERTIONS" > "$0.installed"; echo "install $VMMEM_ASSERTIONS" ;;
*pip* | *compileall*) ;;
*) echo "run $(cat "$0.installed")" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


def make(checkout, *arguments, **variables):
    """Runs make, which may fail, with no package index and no settings from an outer make."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MAKE", "MFLAGS", "PIP_", "PYTEST_", "PYTHONPATH", "ARGS"))
    }
    env = inherited | {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull} | variables
    command = ["make", "--silent", *arguments]
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)


def events(checkout, *targets, **variables):
    for environment in checkout / ".venv", checkout / "build/cuda-venv":
        if not (python := environment / "bin/python").exists():
            python.parent.mkdir(parents=True)
            python.write_text(RECORDING_PYTHON)
            python.chmod(0o755)
            (environment / "has-pip").touch()
    result = make(checkout, *targets, MIMALLOC="not fetched", **variables)
    assert result.returncode == 0, result.stderr
    return re.findall(r"^(?:install|run) \w+$", result.stdout, re.MULTILINE)


def test_each_target_gets_its_build_whatever_ran_before(checkout):
    switching = ["install OFF", "install ON", "run ON", "install OFF", "run OFF"]
    assert events(checkout, "build", "test", "bench-plan") == switching
    assert events(checkout, "test", "test-peers") == ["install ON", "run ON", "run ON"]
    assert events(checkout, "test-numpy", "test-preloaded") == ["run ON", "run ON"]


@pytest.mark.parametrize("target", ["test-torch-cuda", "test-gpu"])
def test_pytorch_s_cuda_build_has_an_environment_of_its_own(checkout, target):
    assert events(checkout, "test", target, "bench-gpu", "test-peers") == [
        *("install ON", "run ON"),
        *("install ON", "run ON", "install OFF", "run OFF"),
        "run ON",
    ]
    assert not [*checkout.glob(".venv/has-torch*"), *checkout.glob(".venv/has-on-gpu")]


@pytest.mark.parametrize(
    "target", ["demo", "bench", "bench-hosts", "bench-plan", "bench-gpu", "bench-torch-cuda"]
)
def test_the_environment_cannot_turn_assertions_on_for_a_benchmark(checkout, target):
    assert events(checkout, target, VMMEM_ASSERTIONS="ON") == ["install OFF", "run OFF"]


@pytest.mark.skipif(not has_assertions(vmmem.library_path()), reason="needs assertions on")
@pytest.mark.parametrize("script", ["bench", "bench_hosts", "bench_plan", "bench_gpu"])
def test_a_benchmark_refuses_a_build_with_assertions(script):
    command = [sys.executable, ROOT / f"benchmarks/{script}.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert "has assertions on" in result.stderr


# ---- OFFLINE=1 ----


def new_python(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


@pytest.fixture
def offline_python(tmp_path):
    """An interpreter that is itself in a virtual environment, with a part of our packages."""
    python = new_python(tmp_path / "machine")
    (site,) = (tmp_path / "machine").glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not NOT_OFFLINE.match(package.name) and package.name != "__pycache__":
            (site / package.name).symlink_to(package)
    return python


@pytest.mark.parametrize(
    ("target", "more"),
    [("bench-gpu", ""), ("test-gpu", ", pytest, ml_dtypes, cuda-core, torch, cupy")],
)
def test_offline_names_the_missing_packages(checkout, tmp_path, target, more):
    python = new_python(tmp_path / "bare")
    result = make(checkout, target, "OFFLINE=1", f"PYTHON={python}")
    assert result.returncode != 0
    assert f"{python} lacks scikit-build-core, numpy, cuda-bindings{more}, and" in result.stderr
    assert "Traceback" not in result.stderr


def test_offline_refuses_a_target_that_would_download(checkout):
    result = make(checkout, "test", "OFFLINE=1")
    assert "OFFLINE=1 works only with test-gpu and bench-gpu" in result.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.peers
def test_the_gpu_tests_run_offline(checkout, offline_python, tmp_path):
    """The simulated driver stands in for a real one, so everything is collected but little run."""
    before = set((tmp_path / "machine").rglob("*"))
    selection = "ARGS=-k 'test_device_count_and_memory or test_a_block_is_counted_and_found'"
    result = make(checkout, "test-gpu", "OFFLINE=1", f"PYTHON={offline_python}", selection)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"vmmem: {checkout}/build/offline/test/" in result.stdout
    assert "with assertions on" in result.stdout
    assert "cuda:0: Simulated" in result.stdout
    assert re.search(r"test_devices.py \.(.|\n)*test_allocators.py \.", result.stdout)
    assert set((tmp_path / "machine").rglob("*")) == before
    assert not (checkout / "build/cuda-sim").exists()
    assert not (checkout / ".venv").exists()


@pytest.mark.peers
def test_the_gpu_benchmark_runs_offline(checkout, offline_python):
    result = make(checkout, "bench-gpu", "OFFLINE=1", f"PYTHON={offline_python}", "ARGS=--dry-run")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ran vmmem, cuMemAlloc" in result.stdout
    assert not has_assertions(str(checkout / "build/offline/bench/vmmem/native/libvmmem.so.0"))


@pytest.mark.peers
def test_an_offline_run_stops_at_its_time_limit(checkout, offline_python):
    arguments = "bench-gpu", "OFFLINE=1", f"PYTHON={offline_python}"
    result = make(checkout, *arguments, VMMEM_OFFLINE_SECONDS="0")
    assert result.returncode != 0
    assert "error: stopped after 0 s" in result.stderr
