"""Argument types and options that several commands share."""

import argparse
import contextlib

from vmmem.sizes import parse_size


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def limit(text: str) -> int | str:
    return text if text == "auto" else size(text)


def positive_size(text: str) -> int:
    if not (nbytes := size(text)):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return nbytes


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (number := float(text.removesuffix("s"))) >= 0:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def size_or_none(text: str) -> str:
    """A size or "none", as ``VMMEM_CACHE_LIMIT`` takes it."""
    return text if text == "none" else str(size(text))


def seconds_or_none(text: str) -> str:
    """Seconds or "none", as ``VMMEM_DECAY`` takes them."""
    if text != "none" and seconds(text) > 1e18:
        raise argparse.ArgumentTypeError(f"{text!r} is too long; say none to keep idle memory")
    return text if text == "none" else f"{abs(seconds(text)):f}"


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="CSV with id,lower,upper,size; plain or gzipped"
    )
