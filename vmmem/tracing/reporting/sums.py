"""Adds up columns by key, exactly, and quickly for millions of rows."""

from typing import NamedTuple

import numpy as np

from vmmem.lifetimes.table import Column


class Sums(NamedTuple):
    """Some bytes and a number of blocks for each key."""

    keys: Column
    nbytes: Column
    blocks: Column

    @classmethod
    def of_blocks(cls, keys: Column, sizes: Column) -> "Sums":
        return cls(keys, sizes, np.ones(len(keys), np.int64)).merged()

    def merged(self) -> "Sums":
        """One row for each distinct key, in the order of the keys."""
        if not len(self.keys):
            return self
        order = np.argsort(self.keys)
        keys = self.keys[order]
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        nbytes, blocks = (np.add.reduceat(column[order], firsts) for column in self[1:])
        return Sums(keys[firsts], nbytes, blocks)

    def regrouped(self, keys: Column) -> "Sums":
        """Give each row a new key, and add up the rows that then share one."""
        return self._replace(keys=keys).merged()

    def rows(self, which: Column | slice) -> "Sums":
        return Sums(*(column[which] for column in self))

    def largest(self, count: int) -> list[tuple[int, int, int]]:
        """Up to ``count`` rows as (key, bytes, blocks), the most bytes first."""
        top = self.rows(np.argsort(-self.nbytes, kind="stable")[:count])
        return list(zip(*(column.tolist() for column in top), strict=True))
