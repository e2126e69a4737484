"""The streams and blocks of the random test, and the record of what should be read from them."""

import ctypes
import dataclasses
import functools
from ctypes import c_int, c_uint, c_void_p

import numpy as np
import witness
from witness import driver, ok

import vmmem
from vmmem.native.binding import call_for_pointer, lib

SAMPLE = 64
FRAMEWORK_STREAM, TRANSIENT_STREAM = 0x100, 0x200
OUT_OF_MEMORY = 2


def c_function(name, *parameters):
    """One that the package does not use, and so has not bound."""
    function = ctypes.CFUNCTYPE(c_int, *parameters)((name, lib))

    def call(*arguments):
        status = function(*arguments)
        if status == OUT_OF_MEMORY:
            raise MemoryError
        assert status == 0, lib.vmmem_last_error()

    return call


record_with_flags = c_function(
    "vmmem_record_stream_with_flags", c_void_p, c_void_p, c_int, c_void_p, c_uint
)


@dataclasses.dataclass(eq=False)
class Lane:
    """A stream of any kind. A temporary one is destroyed as soon as its block allows."""

    device: vmmem.Device
    handle: int
    stream: vmmem.Stream | None = None
    flags: int = 0
    temporary: bool = False

    @classmethod
    def of_stream(cls, device):
        stream = vmmem.Stream(device)
        return cls(device, stream.handle, stream)

    @classmethod
    def of_handle(cls, device, blocking=False, **options):
        return cls(device, int(witness.new_bare_stream(int(not blocking), device.id)), **options)

    @property
    def argument(self):
        return self.stream or self.handle or None

    def wait_for(self, other):
        if self.stream and other.stream:
            self.stream.wait_for(other.stream)
        elif other is not self:
            witness.queue_wait(self, other)

    def synchronize(self):
        """Through vmmem, which may do so while another stream captures."""
        lib.vmmem_cuda_stream_synchronize(self.device.id, self.handle)

    def destroy(self):
        ok(driver.cuStreamDestroy(self.handle))


class RawMemory:
    """A block from the C interface, which alone takes stream flags."""

    def __init__(self, pool, nbytes, lane, alloc):
        self.pool, self.device, self.nbytes = pool, pool.device, nbytes
        alloc = alloc or functools.partial(lib.vmmem_alloc, pool.handle)
        self.data_ptr = call_for_pointer(alloc, nbytes, 256, lane.flags, lane.handle)

    def record(self, lane):
        record_with_flags(self.pool.handle, self.data_ptr, lane.device.id, lane.handle, lane.flags)

    def free(self):
        lib.vmmem_free(self.pool.handle, self.data_ptr)


class Block:
    """Memory that queued work fills with one value, its mark."""

    def __init__(self, pool, nbytes, lane, alloc=None):
        self.lane, self.users, self.mark = lane, [lane], None
        if lane.flags:
            self.memory = RawMemory(pool, nbytes, lane, alloc)
        else:
            self.memory = pool.empty(nbytes, "uint8", stream=lane.argument)

    def fill(self, mark):
        self.mark = mark
        witness.queue_fill(self.memory, mark, self.lane)

    def share_with(self, lane):
        if lane is self.lane:
            return
        lane.wait_for(self.lane)
        self.users.append(lane)
        if isinstance(self.memory, RawMemory):
            self.memory.record(lane)
        else:
            self.memory.record_stream(lane.argument)

    def spots(self):
        """Evenly spread, and the end: blocks that overlap are sure to disturb one another."""
        start, nbytes = self.memory.data_ptr, self.memory.nbytes
        size, step = min(SAMPLE, nbytes), max(2**16, nbytes // 64)
        return [(start + at, size) for at in [*range(0, nbytes - size, step), nbytes - size]]

    def drop(self):
        if isinstance(self.memory, RawMemory):
            self.memory.free()
        self.memory = None


class Samples:
    """Rows of memory that queued work copies spots into, and what each row should then hold."""

    def __init__(self, memory):
        self.memory, self.expected = memory, []

    @property
    def room(self):
        return self.memory.nbytes // SAMPLE - len(self.expected)

    def _next_row(self):
        return self.memory.data_ptr + len(self.expected) * SAMPLE

    def take(self, block, lane):
        """Another device reads with a kernel, since only that needs peer access."""
        with witness.context(lane.device.id):
            for address, size in block.spots():
                assert self.room
                row = self._next_row()
                if lane.device == block.lane.device:
                    ok(driver.cuMemcpyAsync(row, address, size, lane.handle))
                else:
                    ok(witness.launch_copy_kernel(row, address, size, lane.device.id, lane))
                self.expected.append(bytes([block.mark]) * size)

    def take_all(self, other, lane):
        assert self.room >= len(other.expected)
        nbytes = len(other.expected) * SAMPLE
        with witness.context(lane.device.id):
            ok(driver.cuMemcpyAsync(self._next_row(), other.memory.data_ptr, nbytes, lane.handle))
        self.expected += other.expected

    def verify(self):
        """The memory is pinned, and all work has ended."""
        rows = np.asarray(self.memory).reshape(-1, SAMPLE)
        for row, expected in zip(rows, self.expected, strict=False):
            assert row[: len(expected)].tobytes() == expected, "a block lost its contents"
        rows.fill(0)
        self.expected.clear()
