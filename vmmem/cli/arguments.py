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


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="CSV with id,lower,upper,size; plain or gzipped"
    )
