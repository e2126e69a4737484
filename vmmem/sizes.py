"""Parses and formats sizes in bytes, with units."""

import ctypes

from vmmem.native.binding import lib

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """``512MiB`` and ``512M`` count in powers of 1024, and ``512MB`` in powers of 1000."""
    nbytes = ctypes.c_size_t()
    # Escaping keeps a NUL from cutting the text short, and control characters out of the message.
    lib.vmmem_parse_size(text.strip().encode("unicode_escape"), nbytes)
    return nbytes.value


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_BINARY) - 1)
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {_BINARY[power]}"


def describe_size(nbytes: int) -> str:
    return f"{nbytes:,} bytes" + (f" ({format_size(nbytes)})" if nbytes >= 1024 else "")
