"""Parses and formats sizes in bytes, with units."""

import re
from fractions import Fraction

from vmmem.errors import InvalidValueError

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")
_UNITS = {
    "": 1,
    **{unit.lower(): 1024**power for power, unit in enumerate(_BINARY)},
    **{letter: 1024**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
}


def parse_size(text: str) -> int:
    """``512MiB`` and ``512M`` count in powers of 1024, and ``512MB`` in powers of 1000."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise InvalidValueError(f"{text!r} is not a size, such as 4096, 512MiB or 1.5GiB")
    size = Fraction(match[1]) * _UNITS[match[2]]
    if size.denominator != 1 and _UNITS[match[2]] == 1:
        raise InvalidValueError(f"{text!r} is not a whole number of bytes")
    if size >= 2**63:
        raise InvalidValueError(f"{text!r} is too large")
    return int(size)


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_BINARY) - 1)
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {_BINARY[power]}"


def describe_size(nbytes: int) -> str:
    return f"{nbytes:,} bytes" + (f" ({format_size(nbytes)})" if nbytes >= 1024 else "")
