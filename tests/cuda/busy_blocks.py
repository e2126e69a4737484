"""Blocks that are dropped with work still queued, and the damage that reusing them would do."""

import witness
from witness import peek, queue_fill


def drop_busy(allocator, size, stream, user=None):
    """Returns the address of a block that was freed with a fill of 1s still queued."""
    x = allocator.empty(size, "uint8", stream=stream)
    if user is not None:
        x.record_stream(user)
    queue_fill(x, 1, stream if user is None else user)
    return x.data_ptr


def assert_keeps_its_contents(array, stream):
    queue_fill(array, 2, stream)
    assert (peek(array, stream) == 2).all()
    witness.synchronize(array.device.id)
    assert (peek(array) == 2).all()
