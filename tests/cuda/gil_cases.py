"""Uses Python's objects while a pool's lock is held by a call that waits for a host function.

The host function is Python code. So whatever waits for that lock with the GIL held hangs for ever,
and test_gil.py runs this as a script.
"""

import contextlib
import ctypes
import faulthandler
import os
import sys
import threading
import time

import numpy as np
import simulator
import witness
from dlpack_structs import USED_NAME, contents, rename_capsule
from support import MIB, MallocBackend

import vmmem


def dropping(value):
    return [value].clear


def consumed(array):
    """A consumer that calls the deleter from C, with the GIL held."""
    capsule = array.__dlpack__(max_version=(1, 0), stream=-1)
    struct = contents(capsule)
    rename_capsule(capsule, USED_NAME)
    address = ctypes.cast(struct.deleter, ctypes.c_void_p).value
    return lambda: ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.addressof(struct))


def with_argument(function, argument):
    return lambda: function(argument)


class FullBackend(MallocBackend):
    def alloc(self, device, nbytes, alignment, stream):
        raise MemoryError


def running_out(allocator):
    def request():
        with contextlib.suppress(MemoryError):
            allocator.empty(4)

    return request


def dropping_numpy_s_own_arrays():
    """The hook must ask whose they are, and some are aligned as vmmem's blocks would be."""
    earlier = [np.empty(2048 + 16 * index, np.uint8) for index in range(64)]
    vmmem.integrations.numpy.install(vmmem.NaiveAllocator("cpu"), all_threads=True)
    return earlier.clear


def forking():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


# Each takes the pool, and returns what to do while its lock is held.
CASES = {
    "empty": lambda pool: with_argument(pool.empty, 4),
    "storage": lambda pool: with_argument(pool.storage, 4),
    "view": lambda pool: with_argument(pool.empty(4).view, 2),
    "adopt": lambda pool: with_argument(vmmem.Storage, pool.alloc(4)),
    "free": lambda pool: with_argument(pool.free, pool.alloc(4)),
    "drop an array": lambda pool: dropping(pool.empty(4)),
    "drop a storage": lambda pool: dropping(pool.storage(4)),
    "drop a capsule": lambda pool: dropping(pool.empty(4).__dlpack__()),
    "drop an import": lambda pool: dropping(
        vmmem.from_dlpack(pool.empty(4).__dlpack__(), stream=-1)
    ),
    "a consumer's deleter": lambda pool: consumed(pool.empty(4)),
    "drop a stream": lambda pool: dropping(vmmem.Stream()),
    "drop a CPU pool": lambda pool: dropping(vmmem.PooledAllocator("cpu").empty(MIB)),
    "graph memory": lambda pool: lambda: vmmem.GraphMemory(pool).release(),
    "run out on the CPU": lambda pool: running_out(
        vmmem.NaiveAllocator("cpu", backend=FullBackend())
    ),
    "NumPy's hook": lambda pool: dropping_numpy_s_own_arrays(),
    "fork": lambda pool: forking,
}


def run(prepare):
    pool, stream = vmmem.PooledAllocator("cuda:0"), vmmem.Stream()
    action, started, ended = prepare(pool), threading.Event(), []

    def host_function():
        started.set()
        time.sleep(0.02)  # after which it needs the GIL again
        ended.append(True)

    witness.launch_host_function(stream, host_function)
    with simulator.settings(synchronize=1):
        growing = threading.Thread(target=pool.storage, args=[4 * MIB])
        growing.start()
        started.wait()
        action()
        growing.join()
    assert ended


if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        run(CASES[name])
