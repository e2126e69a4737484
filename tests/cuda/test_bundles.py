"""Large blocks get their pages in bundles: several pages for each of the driver's handles."""

import random

import pytest
import simulator
from support import GIB, MIB, run_python

import vmmem

pytestmark = pytest.mark.sim


def test_large_blocks_need_few_handles():
    code = """
        import simulator
        for size in (128 * MIB, 128 * MIB + 4 * KIB):
            pool = vmmem.PooledAllocator("cuda")
            with simulator.counting_calls() as calls:
                blocks = [pool.empty(size, "uint8") for _ in range(64)]
            assert calls["cuMemCreate"] <= 4096 / 6
            del blocks, pool
            assert simulator.live()["handles"] == 0
    """
    run_python(code, {"CUDA_SIM_MEMORY": str(9 * GIB)})


def test_a_pool_under_a_small_limit_makes_no_bundles():
    pool = vmmem.PooledAllocator("cuda", limit=GIB)
    with simulator.counting_calls() as calls:
        pool.empty(128 * MIB, "uint8")
    assert calls["cuMemCreate"] == 64


def test_a_small_block_keeps_only_its_own_bundle(gpu_pool):
    gpu_pool.empty(256 * MIB, "uint8")
    before, kept = gpu_pool.empty(101 * MIB, "uint8"), gpu_pool.empty(MIB, "uint8")
    kept.copyfrom([7] * MIB)
    del before
    gpu_pool.release()
    assert 2 * MIB < gpu_pool.used_memory <= 8 * MIB
    assert (kept.numpy() == 7).all()
    del kept
    gpu_pool.release()
    assert gpu_pool.used_memory == 0


def test_idle_bundles_make_way_on_a_full_device(gpu_pool):
    vmmem.MemoryManager().clear()
    count = vmmem.cuda_memory_info().free // (128 * MIB)
    kept = [gpu_pool.empty(128 * MIB, "uint8") for _ in range(count)][::2]
    assert gpu_pool.empty((count - len(kept)) * 128 * MIB, "uint8").nbytes > GIB


@pytest.mark.parametrize("seed", range(3))
def test_bundles_that_were_cut_up_go_back_whole(gpu_pool, streams, seed):
    choose, live, before = random.Random(seed), [], simulator.live()["handles"]
    for _ in range(1500):
        step = choose.random()
        if step < 0.05:
            choose.choice([gpu_pool.release, gpu_pool.compact])()
            gpu_pool.check()
        elif step < 0.07:
            gpu_pool.resize_cache(choose.choice([None, None, 50 * MIB]))
        elif len(live) > choose.randrange(40):
            live.pop(choose.randrange(len(live)))
        else:
            size = int(2 ** choose.uniform(20, 28))
            live.append(gpu_pool.empty(size, "uint8", stream=choose.choice(streams)))
    live.clear()
    gpu_pool.release()
    assert (gpu_pool.used_memory, simulator.live()["handles"]) == (0, before)


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap"])
def test_a_driver_that_keeps_failing_loses_no_bundle(call):
    before = simulator.live()["handles"]
    for nth in range(1, 8):
        pool = vmmem.PooledAllocator("cuda")
        with simulator.failing(call, nth=nth, times=4):
            try:
                pool.empty(40 * MIB, "uint8")
            except vmmem.DeviceError:
                assert call != "cuMemUnmap"
            pool.release()
        pool.check()
        assert not pool.empty(21 * MIB, "uint8", zero=True).numpy().any()
        del pool
        # Addresses that still had a mapping when their range ended can never be freed.
        assert simulator.live()["handles"] == before
