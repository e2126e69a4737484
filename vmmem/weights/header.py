"""Reads and checks the header of a safetensors file.

A file is the header's length in 8 little-endian bytes, the header in JSON, and then the tensors'
bytes, with no gap or overlap. A bad header raises ValueError, to which the caller adds the file.
"""

import codecs
import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vmmem.dtypes import SCALARS
from vmmem.weights.json_cursor import JsonCursor, shown

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
MOST_HEADER_BYTES = 100_000_000  # the format's own limit

_LENGTH_BYTES = 8
_PIECE_BYTES = 256 * 1024
_MOST_DIMENSIONS = 64
_SIZE_END = 2**63
_METADATA = "__metadata__"

# What people most often have in place of the file that they meant, by its first bytes.
_OTHER_FORMATS = {
    b"version ": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
    b"PK\3\4": "a zip archive, such as torch.save writes",
    b"\x80\x02": "a pickle",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "packed with gzip",
    b"<": "a web page or XML, as a failed download leaves",
    b"{": "JSON; if it is an index, its name must end in .json",
}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int
    """Bytes from the start of the file."""
    nbytes: int


def element_alignment(dtype: str) -> int:
    return SCALARS[dtype].bits // 8 or 1


def read_header(read: Callable[[int], bytes], file_size: int) -> list[Tensor]:
    """The tensors, in the order of their bytes. ``read`` gives up to that many further bytes."""
    length = _header_length(b"".join(_pieces(read, min(file_size, _LENGTH_BYTES))), file_size)
    data_start = _LENGTH_BYTES + length
    tensors = _parse(JsonCursor(_header_text(read, length)), data_start)
    tensors.sort(key=operator.attrgetter("start", "nbytes"))
    _check_coverage(tensors, data_start, file_size)
    return tensors


def _pieces(read: Callable[[int], bytes], nbytes: int) -> Iterator[bytes]:
    while nbytes:
        if not (piece := read(min(nbytes, _PIECE_BYTES))):
            raise ValueError("the file shrank while its header was being read")
        nbytes -= len(piece)
        yield piece


def _header_length(first_bytes: bytes, file_size: int) -> int:
    if len(first_bytes) < _LENGTH_BYTES:
        raise ValueError(f"the file has only {file_size} bytes, too few for a header")
    length = int.from_bytes(first_bytes, "little")
    if length > MOST_HEADER_BYTES:
        for magic, kind in _OTHER_FORMATS.items():
            if first_bytes.startswith(magic):
                raise ValueError(f"this is not a safetensors file: it looks like {kind}")
        raise ValueError(
            f"this is not a safetensors file, or it is damaged: its header claims {length:,} "
            f"bytes, and the format allows {MOST_HEADER_BYTES:,}"
        )
    if length > file_size - _LENGTH_BYTES:
        raise ValueError(
            f"the file is truncated or damaged: its header claims {length:,} bytes, "
            f"but only {file_size - _LENGTH_BYTES:,} follow"
        )
    return length


def _header_text(read: Callable[[int], bytes], length: int) -> str:
    """A length that is too large takes in tensors. Checking each piece stops at the first one."""
    decoder, parts = codecs.getincrementaldecoder("utf-8")(), []
    with contextlib.suppress(UnicodeDecodeError):
        for piece in _pieces(read, length):
            if b"\0" in piece:
                break
            parts.append(decoder.decode(piece))
        else:
            decoder.decode(b"", final=True)
            return "".join(parts)
    raise ValueError(f"the header is not UTF-8 text, or is shorter than its {length:,} bytes")


def _parse(cursor: JsonCursor, data_start: int) -> list[Tensor]:
    tensors, names = [], set()
    for name in cursor.members():
        try:
            if name in names:
                raise ValueError("it appears twice in the header")
            names.add(name)
            if name == _METADATA:
                _skip_metadata(cursor)
            else:
                tensors.append(_tensor(name, cursor.small_value(), data_start))
        except ValueError as error:
            subject = name if name == _METADATA else f"tensor {shown(name)}"
            raise ValueError(f"{subject}: {error}") from None
    cursor.end()
    return tensors


def _skip_metadata(cursor: JsonCursor) -> None:
    if not cursor.skip("null"):
        for _ in cursor.members():
            cursor.string()


def _are_sizes(values: Any) -> bool:
    if type(values) is not list:
        return False
    # A loop is twice as quick as all(), and this is much of the time that mapping a model takes.
    for value in values:  # noqa: SIM110
        if type(value) is not int or not 0 <= value < _SIZE_END:  # to isinstance, True is an int
            return False
    return True


def _tensor(name: str, fields: Any, data_start: int) -> Tensor:
    if type(fields) is not dict:
        raise ValueError("its description is not a JSON object")
    try:
        code, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    except KeyError as missing:
        raise ValueError(f"it has no {missing}") from None
    if type(code) is not str or code not in DTYPES:
        raise ValueError(f"its dtype {shown(code)} is unknown")
    if not _are_sizes(shape):
        raise ValueError(f"its shape {shown(shape)} is not a list of sizes")
    if len(shape) > _MOST_DIMENSIONS:
        raise ValueError(f"it has {len(shape)} dimensions, and the limit is {_MOST_DIMENSIONS}")
    if not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"its data_offsets {shown(offsets)} are not a start and an end")

    dtype, count, nbytes = DTYPES[code], math.prod(shape), offsets[1] - offsets[0]
    # An empty tensor has strides too, and they must fit in 63 bits.
    if (count or math.prod(filter(None, shape))) * element_alignment(dtype) >= _SIZE_END:
        raise ValueError(f"its shape {shown(shape)} is too large")
    needed, spare_bits = divmod(count * SCALARS[dtype].bits, 8)
    if spare_bits:
        raise ValueError(f"its {count:,} values of {code} do not fill whole bytes")
    if needed != nbytes:
        raise ValueError(
            f"{code} of shape {shown(shape)} needs {needed:,} bytes, "
            f"but its data_offsets {offsets} give it {nbytes:,}"
        )
    return Tensor(name, dtype, shape, data_start + offsets[0], nbytes)


def _check_coverage(tensors: list[Tensor], data_start: int, file_size: int) -> None:
    def last_of(count: int) -> str:
        return f"tensor {shown(tensors[count - 1].name)}" if count else "the header"

    end = data_start
    for index, (name, _, _, start, nbytes) in enumerate(tensors):
        if start < end:
            raise ValueError(f"tensor {shown(name)}: it overlaps {last_of(index)}")
        if start > end:
            raise ValueError(
                f"tensor {shown(name)}: there is a gap of {start - end:,} bytes "
                f"between {last_of(index)} and it"
            )
        end += nbytes
        if end > file_size:
            raise ValueError(
                f"tensor {shown(name)}: it ends at byte {end:,}, but the file has only "
                f"{file_size:,}; the file is truncated, or its header is wrong"
            )
    if end < file_size:
        raise ValueError(
            f"the {file_size - end:,} bytes after {last_of(len(tensors))} belong to no tensor"
        )
