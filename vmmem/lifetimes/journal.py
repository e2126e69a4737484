"""Reads the records of a journal, which ``native/journal/format.h`` defines."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.stacks import Frame, Stack

SIGNATURE = b"vmmem journal\n"
RECORD_BYTES = 64

# It is called with a number of bytes and an offset, and gives fewer bytes at the end of the file.
Reader: TypeAlias = Callable[[int, int], bytes]
Records: TypeAlias = np.ndarray[Any, np.dtype[np.void]]

RECORD = np.dtype(
    [(name, "<i8") for name in ("lower", "upper", "size", "ordinal", "lower_time", "upper_time")]
    + [(name, "<u4") for name in ("stack", "label", "alignment_log2", "check")]
)

_VERSION = 1
_HEADER = struct.Struct("<16s8q")
_HEADER_BYTES, _CHUNK_BYTES, _TEXT_UNIT = 4096, 65536, 8
_TABLE, _RING = 1, 2
_CHECK_FACTOR = 0x9E3779B97F4A7C15
# The writer adds each word to the sum and then multiplies, so the first word gets every factor.
_WORD_FACTORS = np.array([pow(_CHECK_FACTOR, 8 - word, 2**64) for word in range(8)], np.uint64)


class Header(NamedTuple):
    steps: int
    peak_step: int
    complete_from: int
    latest_time: int
    ended: int
    error: int
    events_too_late: int


def read_header(read: Reader, name: str) -> Header:
    data = read(_HEADER.size, 0)
    if len(data) < _HEADER.size or not data.startswith(SIGNATURE):
        raise InvalidValueError(f"{name}: this is not a journal, or it was cut short")
    _, version, *numbers = _HEADER.unpack(data)
    if version != _VERSION:
        raise InvalidValueError(f"{name}: a journal of version {version} needs a later vmmem")
    if min(numbers) < 0 or max(numbers) >= 2**62:
        raise InvalidValueError(f"{name}: the journal's header is damaged")
    return Header(*numbers)


def with_right_checks(records: Records) -> Records:
    """Leave out the records that were never written, or only in part."""
    words = np.ascontiguousarray(records).view("<u8").reshape(-1, 8)
    checks = records["check"].astype(np.uint64)
    sums = words @ _WORD_FACTORS + _WORD_FACTORS[0] - (checks << np.uint64(32)) * _WORD_FACTORS[7]
    whole: Records = records[sums >> np.uint64(32) == checks]
    return whole


class JournalFile:
    """A journal's chunks and texts. Its process may still be writing it."""

    def __init__(self, read: Reader, name: str) -> None:
        self.read, self.name = read, name
        self._frames: dict[int, Frame] = {}

    def _chunks_of_kind(self, kind: int) -> Iterator[int]:
        offset = _HEADER_BYTES
        while start := self.read(8, offset):
            if int.from_bytes(start, "little") == kind:
                yield offset
            offset += _CHUNK_BYTES

    def chunks(self) -> Iterator[int]:
        """The offsets of the chunks of records.

        The table comes first. A block that leaves it meanwhile is then found in the ring.
        """
        yield from self._chunks_of_kind(_TABLE)
        yield from self._chunks_of_kind(_RING)

    def records(self, chunk: int) -> Records:
        """They are not checked."""
        data = self.read(_CHUNK_BYTES - RECORD_BYTES, chunk + RECORD_BYTES)
        return np.frombuffer(data, RECORD, len(data) // RECORD_BYTES)

    def damaged(self, cause: str) -> InvalidValueError:
        return InvalidValueError(f"{self.name}: the journal is damaged or cut short: {cause}")

    def _text(self, number: int) -> bytes:
        offset = number * _TEXT_UNIT
        length = self.read(4, offset)
        nbytes = int.from_bytes(length, "little")
        if len(length) < 4 or nbytes > _CHUNK_BYTES:
            raise self.damaged("a label or a stack is missing")
        return self.read(nbytes, offset + 4)

    def label(self, number: int) -> str:
        return self._text(number).decode(errors="replace") if number else ""

    def _frame(self, number: int) -> Frame:
        if number not in self._frames:
            text = self._text(number)
            try:
                file, function, _ = text[4:].decode(errors="surrogatepass").split("\0")
            except ValueError:
                raise self.damaged("a frame cannot be read") from None
            self._frames[number] = Frame(file, int.from_bytes(text[:4], "little"), function)
        return self._frames[number]

    def stack(self, number: int) -> Stack:
        text = self._text(number) if number else b""
        return tuple(map(self._frame, np.frombuffer(text, "<u4", len(text) // 4).tolist()))
