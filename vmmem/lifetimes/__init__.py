"""Buffers and their lifetimes, and the CSV files that traces and plans are kept in."""

from typing import TYPE_CHECKING

from vmmem.lazy import defer

if TYPE_CHECKING:
    from vmmem.lifetimes.loading import load
    from vmmem.lifetimes.table import Lifetime, Lifetimes

__all__ = ["Lifetime", "Lifetimes", "load"]

defer(__name__, {".loading": ["load"], ".table": ["Lifetime", "Lifetimes"]})
