"""The work of a child under `vmmem run --limit 32MiB`. It never imports vmmem."""

import ctypes
import os

import numpy as np

MIB = 2**20


def use_malloc(nbytes):
    """A bytearray would not do, because free-threaded Python takes that from a heap of its own."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.malloc(nbytes))
    ctypes.memset(block, 1, nbytes)
    libc.free(block)


def work(*unused):
    """Returns the process's id if the limit refuses what it should, and nothing else."""
    kept = np.ones(20 * MIB, "uint8")
    use_malloc(50 * MIB)
    try:
        np.ones(len(kept), "uint8")
    except MemoryError:
        return os.getpid()
    raise AssertionError("the limit is not in force")


def assert_covered(summary):
    assert summary.hosts.startswith("numpy hooked")
    assert summary.refused >= 1
    assert summary.rss >= 70 <= summary.live


def wsgi_app(environment, start_response):
    start_response("200 OK", [])
    return [b"%d" % work()]


async def asgi_app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"%d" % work()})


if __name__ == "__main__":
    print(work())
