import gc
import importlib
import os
import sys
import sysconfig
from pathlib import Path

import pytest
import simulator
from builds import has_assertions

import vmmem

pytest.register_assert_rewrite("support")

# These need PyTorch's CUDA build, so they run only when the command line names them.
collect_ignore = ["torch_cuda"]


def pytest_configure():
    os.environ["VMMEM_CACHE_DIR"] = str(Path(__file__).parent.parent / "build/cache")
    # OpenBLAS's threads would spin for 0.1 s in each of the hundreds of processes that tests start.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if not simulator.ON_GPU:
        simulator.install()
    elif not vmmem.cuda_device_count():
        raise pytest.UsageError("VMMEM_TEST_GPU is set, but there is no CUDA device")


def pytest_report_header():
    library = vmmem.library_path()
    return [
        f"vmmem: {library}, with assertions {'on' if has_assertions(library) else 'off'}",
        f"cuda:0: {simulator.device_name() if simulator.ON_GPU else 'the simulated driver'}",
    ]


def pytest_runtest_setup(item):
    if simulator.ON_GPU and item.get_closest_marker("sim"):
        pytest.skip("needs the simulated driver's controls")


@pytest.fixture(autouse=True)
def _no_cuda_violations():
    yield
    assert simulator.take_violations() == 0


@pytest.fixture(autouse=True)
def _the_gil_stays_off():
    """Free-threaded Python turns the GIL on when it imports an extension that has not declared
    itself safe without it. The tests would then pass, and prove nothing about free threading."""
    yield
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled(), "an imported extension has turned the GIL on"


def checked(allocator):
    yield allocator
    allocator.check()


@pytest.fixture(params=[vmmem.NaiveAllocator, vmmem.PooledAllocator], ids=["naive", "pooled"])
def allocator(request):
    yield from checked(request.param("cpu"))


@pytest.fixture
def pool():
    yield from checked(vmmem.PooledAllocator("cpu"))


@pytest.fixture
def manager():
    manager = vmmem.MemoryManager.global_instance()
    yield manager
    manager.set_default_allocator(manager.get_or_create_allocator("cpu", "pooled"))


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def torch():
    return importlib.import_module("torch")
