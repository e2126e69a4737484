from concurrent.futures import ThreadPoolExecutor

import pytest
import simulator
import witness
from random_streams import Exercise
from support import MIB

import vmmem


def assert_random_work_is_right(seed, operations):
    counts = Exercise(seed).run(operations)
    rarest = "large", "captured", "replayed", "released", "dropped by a host function"
    assert all(counts[kind] >= 5 for kind in rarest)


def test_random_work_on_many_streams_and_two_devices():
    assert_random_work_is_right(seed=0, operations=100_000)


@pytest.mark.sim
def test_random_work_when_calls_synchronise():
    """Work also ends after a few polls here, so memory changes streams without a wait."""
    with simulator.settings(synchronize=1, polls=5):
        assert_random_work_is_right(seed=1, operations=20_000)


def test_threads_share_streams_and_one_tight_pool(gpu_allocator):
    gpu_allocator.limit = 24 * MIB
    streams = [vmmem.Stream(gpu_allocator.device) for _ in range(2)]

    def work(mark):
        for step in range(400):
            own, user = streams[step % 2], streams[step // 2 % 2]
            x = gpu_allocator.empty((step * 7919 % 600 + 1) ** 2 * 4, "uint8", stream=own)
            user.wait_for(own)
            x.record_stream(user)
            witness.queue_fill(x, mark, user)
            assert step % 5 or (x.numpy() == mark).all()
            if step % 97 == 0:
                gpu_allocator.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))
    gpu_allocator.release()
    assert gpu_allocator.stats()[:3] == (0, 0, 0)
