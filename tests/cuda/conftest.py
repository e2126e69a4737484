from pathlib import Path

import pytest

import vmmem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cuda)


@pytest.fixture(autouse=True)
def _no_stray_driver_calls(no_gc):
    """Garbage collection is off: freeing an earlier test's arrays would add to our call counts."""


@pytest.fixture
def gpu_pool():
    pool = vmmem.PooledAllocator("cuda:0")
    yield pool
    pool.check()


@pytest.fixture(
    params=[
        pytest.param((vmmem.PooledAllocator, 0), id="pooled"),
        pytest.param((vmmem.NaiveAllocator, 0), id="naive"),
        pytest.param((vmmem.PooledAllocator, 2), id="segments", marks=pytest.mark.sim),
    ]
)
def gpu_allocator(request):
    kind, device_id = request.param
    allocator = kind(vmmem.cuda(device_id))
    yield allocator
    allocator.check()


@pytest.fixture
def streams():
    return vmmem.Stream(), vmmem.Stream()


@pytest.fixture
def two_devices():
    if vmmem.cuda_device_count() < 2:
        pytest.skip("needs two devices")
