"""Python's objects beside host functions, which are Python code too."""

import sys
import weakref

import pytest
import simulator
import witness
from support import TESTS, run
from witness import driver, ok

import vmmem


@pytest.mark.sim
@pytest.mark.parametrize("debug", ["0", "1"])
def test_nothing_waits_for_a_device_s_pool_with_the_gil_held(debug):
    variables = {"PYTHONPATH": str(TESTS), "VMMEM_DEBUG": debug}
    assert run(sys.executable, TESTS / "cuda/gil_cases.py", env=variables).stdout.endswith("fork\n")


class ForeignStream:
    """Like CuPy's, it calls CUDA as it dies."""

    def __init__(self):
        self.handle = int(witness.new_bare_stream())

    def __cuda_stream__(self):
        return 0, self.handle

    def __del__(self):
        with witness.context():
            ok(driver.cuStreamDestroy(self.handle))


def recorded(array, stream):
    array.record_stream(stream)
    return array


HOLDERS = {
    "array": lambda pool, stream: pool.empty(4, stream=stream),
    "view": lambda pool, stream: pool.empty(4, stream=stream).view(2),
    "recorded": lambda pool, stream: recorded(pool.empty(4), stream),
    "buffer": lambda pool, stream: pool.alloc(4, stream=stream),
    "capsule": lambda pool, stream: pool.empty(4, stream=stream).__dlpack__(),
    "import": lambda pool, stream: recorded(
        vmmem.from_dlpack(pool.empty(4).__dlpack__(dl_device=pool.device)), stream
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", [vmmem.Stream, ForeignStream])
@pytest.mark.parametrize("device", ["cuda:0", "pinned"])
def test_a_stream_s_last_holder_can_be_dropped_in_a_host_function(streams, device, kind, holder):
    """The simulated driver counts a CUDA call from there as a violation."""
    pool, stream = vmmem.PooledAllocator(device), kind()
    held, alive = [HOLDERS[holder](pool, stream)], weakref.ref(stream)
    streams_before = simulator.ON_GPU or simulator.live()["streams"]
    del stream
    drop = (lambda: pool.free(held.pop())) if holder == "buffer" else held.clear
    witness.launch_host_function(streams[0], drop)
    streams[0].synchronize()
    pool.release()
    assert (held, alive(), pool.stats()[:3]) == ([], None, (0, 0, 0))
    assert simulator.ON_GPU or simulator.live()["streams"] == streams_before - 1
