"""Fills a CUDA storage from the host, through a bounded amount of pinned memory."""

from collections.abc import Iterator

from vmmem.devices import pinned
from vmmem.native import _ext
from vmmem.storage.storage import Storage
from vmmem.streams import Stream

BUFFER_BYTES = 8 * 2**20
_BUFFERS = 2


class Uploader:
    """Hands out pinned memory that stands for the storage's bytes, from its start to its end.

    While the caller fills one buffer, the device copies the other. Each buffer has its own stream,
    so that waiting for one buffer does not wait for the other. Streams are recorded on the memory
    that they use, so after an error everything can simply be dropped.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        size, device = min(BUFFER_BYTES, storage.nbytes), storage.device
        count = min(_BUFFERS, -(-storage.nbytes // BUFFER_BYTES))
        self._buffers = [
            (_ext.empty(size, "uint8", pinned()), Stream(device)) for _ in range(count)
        ]
        self._sent = self._filled = 0

    def next_bytes(self, nbytes: int) -> Iterator[memoryview]:
        """Yield pieces that add up to ``nbytes``. Fill each before asking for another."""
        while nbytes:
            buffer, stream = self._buffers[0]
            if not self._filled:
                stream.synchronize()
            count = min(nbytes, buffer.nbytes - self._filled)
            yield memoryview(buffer)[self._filled : self._filled + count]
            self._filled += count
            nbytes -= count
            if self._filled == buffer.nbytes:
                self._send()

    def finish(self) -> None:
        """Wait until the device has every byte."""
        if self._filled:
            self._send()
        for _, stream in self._buffers:
            stream.synchronize()
            self._storage.erase_stream(stream)  # or the weights would keep it alive

    def _send(self) -> None:
        buffer, stream = self._buffers[0]
        target = self._storage.alloc_ndarray(self._sent, self._filled, "uint8")
        target.copyfrom(buffer.view(self._filled), stream=stream)
        self._sent, self._filled = self._sent + self._filled, 0
        self._buffers.append(self._buffers.pop(0))
