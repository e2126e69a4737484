"""Converts between packed values, of under 8 bits each, and NumPy's one byte for each value.

Values fill each byte from its lowest bit. The layout repeats after a *group*, the fewest values
that fill whole bytes: two int4 values in one byte, or four float6 values in three. Both directions
work through the array a piece at a time, so that their temporary arrays stay small.
"""

import math
from typing import Any

import numpy as np

_PIECE_VALUES = 256 * 1024  # a whole number of groups, for every width

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


def packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def merge_byte(old: int, new: int, low_bits: int) -> int:
    """The lowest bits of ``new``, with the other bits of ``old``."""
    mask = (1 << low_bits) - 1
    return new & mask | old & ~mask


def _group_size(bits: int) -> tuple[int, int]:
    """In values, and in bytes."""
    group_bits = math.lcm(bits, 8)
    return group_bits // bits, group_bits // 8


def _as_rows(data: Bytes, width: int) -> Bytes:
    """A copy with ``width`` bytes in each row, and zeros to complete the last."""
    rows = np.zeros((-(-len(data) // width), width), np.uint8)
    rows.reshape(-1)[: len(data)] = data
    return rows


def _pack_piece(values: Bytes, bits: int) -> Bytes:
    group_values, group_bytes = _group_size(bits)
    groups = _as_rows(values, group_values)
    groups &= (1 << bits) - 1
    packed = np.zeros((len(groups), group_bytes), np.uint8)
    for position in range(group_values):
        byte, shift = divmod(position * bits, 8)
        packed[:, byte] |= groups[:, position] << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= groups[:, position] >> (8 - shift)
    return packed.reshape(-1)[: packed_size(len(values), bits)]


def _unpack_piece(packed: Bytes, bits: int, out: Bytes) -> None:
    group_values, group_bytes = _group_size(bits)
    groups = _as_rows(packed, group_bytes)
    for position in range(group_values):
        byte, shift = divmod(position * bits, 8)
        values = groups[:, byte] >> shift
        if shift + bits > 8:
            values |= groups[:, byte + 1] << (8 - shift)
        column = out[position::group_values]
        column[:] = values[: len(column)]
    out &= (1 << bits) - 1


def pack(values: np.ndarray[Any, Any], scalar: np.dtype[Any], bits: int, out: Bytes) -> None:
    """Convert ``values`` to ``scalar``, and pack them in row-major order.

    ``out`` must not overlap them. The bits of its last byte that no value needs are left alone.
    """
    # NumPy's flat iterator takes any strides, but is slower, and limited to 32 dimensions.
    flat = values.reshape(-1) if values.flags.c_contiguous else values.squeeze().flat
    for start in range(0, values.size, _PIECE_VALUES):
        piece = np.asarray(flat[start : start + _PIECE_VALUES], scalar)
        packed = _pack_piece(piece.view(np.uint8), bits)
        if low_bits := len(piece) * bits % 8:
            packed[-1] = merge_byte(int(out[-1]), int(packed[-1]), low_bits)
        first = packed_size(start, bits)
        out[first : first + len(packed)] = packed


def unpack(packed: Bytes, bits: int, out: Bytes) -> None:
    """Give each value one byte of ``out``.

    ``packed`` may be the last bytes of ``out`` itself: each piece is read before it is written,
    and the writing catches up with the reading only at the very end.
    """
    for start in range(0, len(out), _PIECE_VALUES):
        end = min(start + _PIECE_VALUES, len(out))
        piece = packed[packed_size(start, bits) : packed_size(end, bits)]
        _unpack_piece(piece, bits, out[start:end])
