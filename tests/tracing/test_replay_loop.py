"""The replay's loop in C."""

import random

import pytest
from support import run_python

import vmmem
from vmmem.tracing import play, replay, replaying


def random_buffers(count):
    dice = random.Random(0)
    return [
        (i, i, i + dice.randrange(1, 50), int(2 ** dice.uniform(0, 23)) - 1, dice.choice([1, 4096]))
        for i in range(count)
    ]


@pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])
def test_it_reserves_what_the_same_calls_from_python_do(kind):
    buffers, allocator, expected = random_buffers(1000), kind("cpu"), []
    allocator.decay = None

    def noting(result):
        expected.append(allocator.stats().reserved_bytes)
        return result

    play(
        buffers,
        lambda size, alignment: noting([allocator.storage(size, alignment)]),
        lambda held: noting(held.clear()),
    )
    result = replay(buffers, allocator.type)
    assert result.reserved_bytes.tolist() == expected
    assert result.peak_live_bytes == allocator.stats().peak_live_bytes
    vmmem.planning.validate(buffers, result.addresses)


def test_a_replay_that_fails_frees_its_blocks(monkeypatch):
    allocator = vmmem.PooledAllocator("cpu", limit="256MiB")
    monkeypatch.setattr(replaying, "PooledAllocator", lambda *_, **__: allocator)
    buffers = random_buffers(1000)
    buffers[700] = ("large", 700, 701, 2**30)
    result = replay(buffers)
    assert result.failed.id == "large"
    assert (result.addresses != 0).tolist() == [i < 700 for i in range(1000)]
    assert (allocator.stats().allocs, allocator.stats().live_blocks) == (700, 0)


def test_ctrl_c_ends_a_replay_and_frees_its_blocks():
    output = run_python("""
        import signal
        from vmmem.tracing import replaying
        allocator = vmmem.NaiveAllocator("cpu")
        replaying.NaiveAllocator = lambda *_, **__: allocator
        table = vmmem.lifetimes.Lifetimes((i, i, i + 9, 2**26) for i in range(20_000))

        def interrupt_once_begun(*_):
            if allocator.stats().allocs > 100:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt_once_begun)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            replaying.replay(table, "naive")
        except KeyboardInterrupt:
            print(allocator.stats().allocs < 20_000, allocator.stats().live_blocks)
    """)
    assert output == "True 0\n"
