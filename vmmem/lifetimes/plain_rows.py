"""Splits thousands of lines into cells at once, if they are as regular as a program writes them.

Whatever is accepted here has the cells that the csv module would find. For anything else this
raises :class:`NotPlainError`, and the reader takes those lines one by one.
"""

import csv

import numpy as np
from numpy.typing import NDArray

from vmmem.lifetimes.table import Column

_NEWLINE, _QUOTE = b'\n"'
# A number of up to 18 digits cannot overflow. Digits are read as words of eight, backwards from
# the end of their cell, so the first cell needs three words of margin before it.
_MOST_DIGITS = 18
_MARGIN = 24
_EACH_BYTE = 0x0101010101010101
# Entry n keeps the last n bytes of a little-endian word.
_LAST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)


class NotPlainError(ValueError):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise NotPlainError


def _eight_digits(words: NDArray[np.uint64], counts: Column) -> Column:
    """The numbers that the last ``counts`` bytes of ``words`` spell."""
    digits = (words ^ ord("0") * _EACH_BYTE) & _LAST_BYTES[counts]
    # Adding 0x76 sets the top bit of any byte that is above 9.
    _require(not ((digits + 0x76 * _EACH_BYTE | digits) & 0x80 * _EACH_BYTE).any())
    # Each step joins neighbouring numbers: first single digits, then pairs, then fours.
    pairs = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF
    fours = (pairs * 100 + (pairs >> 16)) & 0x0000FFFF0000FFFF
    return np.asarray((fours * 10_000 + (fours >> 32)) & 0xFFFFFFFF, np.int64)


def _outside_quotes(text: NDArray[np.uint8], separators: Column, delimiter: int) -> Column:
    """Drop the separators that are within quoted cells. No such cell may span lines."""
    quotes = np.flatnonzero(text == _QUOTE)
    # A doubled quote counts as one that closes and one that opens again.
    neighbours = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
    _require(np.isin(neighbours, [delimiter, _NEWLINE, _QUOTE]).all())
    is_inside = np.searchsorted(quotes, separators) % 2 == 1
    _require((text[separators[is_inside]] != _NEWLINE).all())
    return np.compress(~is_inside, separators)


class PlainRows:
    """Whole lines, each of which is one row of ``width`` cells."""

    def __init__(self, lines: str, delimiter: str, width: int) -> None:
        if "\r" in lines:
            lines = lines.replace("\r\n", "\n")
            _require("\r" not in lines)
        last_newline = b"" if lines.endswith("\n") else b"\n"
        data = b"".join([b"\n" * _MARGIN, lines.encode(), last_newline])
        self._text = text = np.frombuffer(data, np.uint8)
        self._words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))

        is_newline = text == _NEWLINE
        self.count = int(np.count_nonzero(is_newline)) - _MARGIN
        ends = np.flatnonzero(is_newline | (text == ord(delimiter)))[_MARGIN:]
        if has_quotes := '"' in lines:
            ends = _outside_quotes(text, ends, ord(delimiter))
        _require(len(ends) == self.count * width and is_newline[ends[width - 1 :: width]].all())
        lengths = np.diff(ends, prepend=_MARGIN - 1) - 1
        _require(lengths.max() <= csv.field_size_limit())
        if has_quotes:
            is_quoted = text[ends - 1] == _QUOTE
            ends, lengths = ends - is_quoted, lengths - 2 * is_quoted
        self._ends, self._lengths = ends.reshape(-1, width), lengths.reshape(-1, width)

    def numbers(self, place: int, default: int | None) -> Column:
        """A column whose cells have digits alone. They may be empty if there is a ``default``."""
        ends, lengths = self._ends[:, place], self._lengths[:, place].copy()
        longest = int(lengths.max())
        _require(longest <= _MOST_DIGITS)
        values = np.zeros(self.count, np.int64)
        for done in range(0, longest, 8):
            words = self._words[ends - (done + 8)]
            values += _eight_digits(words, np.clip(lengths - done, 0, 8)) * 10**done
        if not lengths.all():
            if default is None:
                raise NotPlainError
            values[lengths == 0] = default
        return values

    def texts(self, place: int) -> list[str]:
        """A column's cells. Unlike those from the csv module, they keep their leading spaces."""
        return self._decode(self._ends[:, place], self._lengths[:, place])

    def sparse_texts(self, place: int) -> dict[int, str]:
        """The cells of a column that are not empty, by row."""
        rows = np.flatnonzero(self._lengths[:, place])
        cells = self._decode(self._ends[rows, place], self._lengths[rows, place])
        return dict(zip(rows.tolist(), cells, strict=True))

    def _decode(self, ends: Column, lengths: Column) -> list[str]:
        # Each cell is copied with the byte after it, which then becomes a newline to split at.
        copied_ends = np.cumsum(lengths + 1) - 1
        sources = np.repeat(ends - copied_ends, lengths + 1)
        sources += np.arange(len(sources))
        copied = self._text.take(sources)
        copied[copied_ends] = _NEWLINE
        return copied.tobytes().decode().replace('""', '"').split("\n")[:-1]
