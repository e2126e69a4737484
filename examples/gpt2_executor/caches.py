"""Three ways to keep a conversation's keys and values, when nobody knows how long it will get."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

import vmmem

from .memory import Tensor
from .model import Config


class Cache(ABC):
    """Its memory is freed when it is dropped."""

    def __init__(self, config: Config) -> None:
        self.token_shape = config.token_shape()
        self.token_bytes = 4 * math.prod(self.token_shape)
        self.layers: list[Tensor] = []

    @abstractmethod
    def grow(self, length: int) -> None:
        """Make each layer `length` tokens long, or raise MemoryError if the limit forbids it."""


class TokenOrderedCache(Cache):
    """Has a row for each token, with its keys and values for every layer, so it fills in order."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Attention reads the same part of every row. If rows were a multiple of 4 KiB apart, those
        # parts would compete for a few sets of the processor's cache. So a row is padded to an odd
        # multiple of 256 bytes.
        self.row_bytes = (math.ceil(self.token_bytes / 256) | 1) * 256

    def by_layer(self, rows: Tensor) -> list[Tensor]:
        """Views of the rows, with their axes in the order that attention expects."""
        tokens = rows[:, : self.token_bytes // 4].reshape(len(rows), *self.token_shape)
        return list(tokens.transpose(1, 2, 3, 0, 4))


class GrowingCache(TokenOrderedCache):
    """Has addresses for the model's longest conversation, but memory only for its own tokens.

    A storage grows at its end and is charged in whole pages. So all layers share one storage, and
    each token's keys and values follow those of the token before.
    """

    def __init__(self, config: Config, pool: vmmem.PooledAllocator) -> None:
        super().__init__(config)
        self.storage = pool.storage(0, max_nbytes=config.n_positions * self.row_bytes)

    def grow(self, length: int) -> None:
        self.storage.resize(length * self.row_bytes)
        rows = self.storage.alloc_ndarray(0, (length, self.row_bytes // 4), "float32")
        self.layers = self.by_layer(np.asarray(rows))


class Ledger:
    """Stands in for a pool's limit and callback, which NumPy lacks."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.on_out_of_memory: Callable[[int], bool] | None = None
        self.charges = weakref.WeakKeyDictionary[Cache, int]()

    def charge(self, cache: Cache, nbytes: int) -> None:
        more = nbytes - self.charges.get(cache, 0)
        while sum(self.charges.values()) + more > self.limit:
            if not (self.on_out_of_memory and self.on_out_of_memory(more)):
                raise MemoryError(f"{more:,} more bytes would exceed the limit")
        self.charges[cache] = nbytes


class FullLengthCache(TokenOrderedCache):
    """One NumPy array for the model's longest conversation.

    Its unused end is never touched, and takes no real memory. Every row is charged even so (without
    its padding), because nothing could refuse a later write to it.
    """

    def __init__(self, config: Config, ledger: Ledger) -> None:
        super().__init__(config)
        ledger.charge(self, config.n_positions * self.token_bytes)
        self.rows = np.empty((config.n_positions, self.row_bytes // 4), np.float32)

    def grow(self, length: int) -> None:
        self.layers = self.by_layer(self.rows[:length])


class ConcatenatedCache(Cache):
    """A NumPy array for each layer, which is replaced by a longer copy at every step.

    Only one layer exists twice at any moment, and that second copy is not charged.
    """

    def __init__(self, config: Config, ledger: Ledger) -> None:
        super().__init__(config)
        self.ledger = ledger
        self.layers = [self.room_for(0) for _ in range(config.n_layer)]

    def room_for(self, count: int) -> Tensor:
        _, _, heads, head_width = self.token_shape
        return np.empty((2, heads, count, head_width), np.float32)

    def grow(self, length: int) -> None:
        self.ledger.charge(self, length * self.token_bytes)
        room = self.room_for(length - self.layers[0].shape[2])
        for index, layer in enumerate(self.layers):
            self.layers[index] = np.concatenate((layer, room), axis=2)
