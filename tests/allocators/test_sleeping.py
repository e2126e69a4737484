"""What a sleeping pool refuses, and sleep on the CPU."""

import copy
import pickle

import numpy as np
import pytest
from support import GIB, KIB, MIB, filled, holds, resident_bytes

import vmmem


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def any_pool(request):
    pool = vmmem.PooledAllocator(request.param)
    yield pool
    pool.check()


def test_allocations_are_refused(any_pool):
    any_pool.on_out_of_memory = lambda nbytes: pytest.fail("it was called")
    kept = [any_pool.empty(16) for _ in range(20)][::2]  # leaves free slots in the thread's cache
    growable = any_pool.storage(1, max_nbytes=GIB)
    any_pool.sleep(keep=False)
    kept.pop()
    for allocate in (
        lambda: any_pool.empty(16),
        lambda: any_pool.storage(0),
        lambda: any_pool.storage(MIB),
        lambda: any_pool.storage(0, max_nbytes=1),
        lambda: growable.resize(2),
    ):
        with pytest.raises(vmmem.DeviceError, match="is asleep"):
            allocate()
    assert any_pool.refusals == 0
    any_pool.wake()
    assert holds(filled(any_pool, 64, 3), 3)


@pytest.mark.parametrize("length", [8, MIB])
def test_copies_are_refused_until_it_wakes(any_pool, length):
    asleep = vmmem.zeros((4, length), "uint8", allocator=any_pool)
    awake = vmmem.zeros((4, length), "uint8", any_pool.device)
    on_host = vmmem.zeros((4, length), "uint8")
    imported = vmmem.from_dlpack(asleep[1:])
    copies = (
        asleep.numpy,
        imported.numpy,
        asleep[::-1, ::2].numpy,
        lambda: int(asleep[1, 1]),
        lambda: asleep.copyfrom(np.ones((4, length), np.uint8)),
        lambda: asleep.copyfrom(np.ones((4, length), np.int16)),
        lambda: asleep.copyfrom(awake),
        lambda: asleep.copyfrom(on_host),
        lambda: awake.copyfrom(asleep),
        lambda: on_host.copyfrom(asleep),
        lambda: awake[:, ::2].copyfrom(asleep[:, 1::2]),
        lambda: asleep.view(3, "uint4").copyfrom([1, 2, 3]),
        lambda: asleep.copyto("cpu"),
        lambda: vmmem.array(asleep),
        lambda: pickle.dumps(asleep),
        lambda: copy.deepcopy(asleep),
    )
    any_pool.sleep(keep=False)
    for attempt in copies:
        with pytest.raises(vmmem.DeviceError, match=f"its pool on {any_pool.device} is asleep"):
            attempt()
    assert holds(awake.copyfrom(on_host), 0)
    any_pool.wake()
    for attempt in copies:
        attempt()


def test_the_cpu_drops_the_contents_and_keeps_the_addresses(pool):
    arrays = [filled(pool, nbytes, 7) for nbytes in (8 * KIB, 300 * KIB, 9 * MIB)]
    with pytest.raises(vmmem.InvalidValueError, match="only with keep=False"):
        pool.sleep()
    assert holds(arrays[-1], 7)
    pool.sleep(keep=False)
    assert pool.used_memory == sum(resident_bytes(x.data_ptr, x.nbytes) for x in arrays) == 0
    del arrays[1]
    pool.limit = 2 * MIB
    with pytest.raises(vmmem.OutOfMemoryError):
        pool.wake()
    pool.limit = None
    pool.wake()
    assert all(holds(array, 0) for array in arrays)
    assert pool.used_memory == 12 * MIB


def test_what_cannot_sleep_says_so(pool):
    naive = vmmem.NaiveAllocator("cpu")
    with pytest.raises(vmmem.InvalidValueError, match="a naive allocator cannot sleep"):
        naive.sleep(keep=False)
    naive.wake()
    with pytest.raises(vmmem.InvalidTypeError, match="keep must be True or False"):
        pool.sleep(2.5)
    assert not naive.asleep
    assert not pool.asleep
