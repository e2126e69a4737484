"""A kernel on one device reads a pooled block of another. Each case needs devices not yet open."""

import pytest
import witness
from support import run_python

SETUP = """
import simulator, witness
pool = vmmem.PooledAllocator("cuda:0")
def peer_reads(array, mark):
    return (witness.read_by_kernel(array, 1) == mark).all()
def is_active(device_id):
    return witness.ok(witness.driver.cuDevicePrimaryCtxGetState(device_id))[1]
"""


@pytest.fixture(autouse=True)
def _needs_peers(two_devices):
    if not witness.ok(witness.driver.cuDeviceCanAccessPeer(1, 0)):
        pytest.skip("cuda:1 cannot reach cuda:0")


@pytest.mark.parametrize(
    "use_the_peer",
    [
        "vmmem.Stream(1)",
        "vmmem.cuda_enable_peer_access(0, 1)",
        "witness.synchronize(1); grown = filled(pool, 8 * MIB, 9)",
    ],
)
def test_a_peer_can_read_earlier_later_and_moved_pages(use_the_peer):
    """ggml-org/llama.cpp 24491"""
    run_python(f"""{SETUP}
earlier = [filled(pool, 2 * MIB, 1) for _ in range(4)]
assert not is_active(1)
{use_the_peer}
assert peer_reads(earlier[0], 1) and peer_reads(filled(pool, 40 * MIB, 2), 2)
pool.release()
del earlier[1::2]
pool.limit = pool.used_memory
assert peer_reads(filled(pool, 4 * MIB, 3), 3) and pool.stats().page_moves
""")


@pytest.mark.sim
def test_devices_that_cannot_be_peers_still_work():
    code = f"""{SETUP}
x = filled(pool, 2 * MIB, 1)
vmmem.cuda_enable_peer_access(0, 1)
assert (x.copyto("cuda:1").numpy() == 1).all()
"""
    run_python(code, {"CUDA_SIM_NO_PEER": "2"})


@pytest.mark.sim
def test_a_peer_that_the_driver_refuses_later_does_not_stop_the_owner():
    run_python(f"""{SETUP}
vmmem.Stream(1)
with simulator.failing("cuMemSetAccess", result=711) as happened:
    x = filled(pool, 2 * MIB, 1)
assert happened == [True] and holds(x, 1)
""")
