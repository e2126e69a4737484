"""Writes a stack in one cell, and reads it back.

A cell looks like ``net.py:7:forward|lib.py:40:call|#1:12:main``, with the innermost frame first.
``#1`` stands for the first file that the cell has named, which keeps deep stacks short. Names are
percent-encoded, so a cell never needs quotes, and a program may split the line at its commas.
"""

import functools
import re
from urllib.parse import quote, unquote

from vmmem.lifetimes.cells import quoted
from vmmem.lifetimes.info import FRAMES_COLUMN
from vmmem.lifetimes.rows import is_formula
from vmmem.lifetimes.stacks import Frame, Stack

# The longest cell that Python's csv module reads by default.
LONGEST_CELL = 2**17
_LEFT_OUT = "<frames left out>"
_CALL = re.compile(r"(-?[0-9]{1,19}):([^:]*)")
# A spreadsheet would take a sign for a formula and digits for a time, and the reader trims spaces.
_UNSAFE_AT_AN_END = re.compile(r"^[-0-9 ]| $")


def _encode(name: str) -> str:
    text = quote(name, safe="/<> ()[]", errors="surrogatepass")
    return _UNSAFE_AT_AN_END.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _decode(text: str) -> str:
    return unquote(text, errors="surrogatepass")


class StackWriter:
    """Remembers encoded names, because the stacks of one trace have most of them in common."""

    def __init__(self) -> None:
        self._encode = functools.cache(_encode)

    def cell(self, stack: Stack) -> str:
        """If the stack is too long for a cell, one frame stands for those in its middle."""
        text, kept = self._whole(stack), len(stack) // 2
        while len(text) > LONGEST_CELL:
            kept = kept * 7 // 8
            middle = Frame(_LEFT_OUT, 0, f"{len(stack) - 2 * kept} frames")
            text = self._whole((*stack[:kept], middle, *stack[len(stack) - kept :]))
        return text

    def _whole(self, stack: Stack) -> str:
        references: dict[str, str] = {}
        frames = []
        for file, line, function in stack:
            if not (place := references.get(file)):
                place, references[file] = self._encode(file), f"#{len(references) + 1}"
            frames.append(f"{place}:{line}:{self._encode(function)}")
        return "|".join(frames)


def _parse_frame(file: str, call: str) -> Frame:
    if not (match := _CALL.fullmatch(call)):
        raise ValueError
    return Frame(_decode(file), int(match[1]), _decode(match[2]))


class StackReader:
    """Makes each distinct frame once, for all the stacks that have it."""

    def __init__(self) -> None:
        self._parse_frame = functools.cache(_parse_frame)

    def stack(self, cell: str) -> Stack:
        # `vmmem plan` copies these cells to its output as they are.
        if is_formula(cell):
            raise ValueError(f"{FRAMES_COLUMN} {quoted(cell)} looks like a formula")
        files: dict[str, str] = {}
        frames = []
        for text in cell.split("|"):
            place, _, call = text.partition(":")
            try:
                if place.startswith("#"):
                    place = files[place]
                else:
                    files[f"#{len(files) + 1}"] = place
                frames.append(self._parse_frame(place, call))
            except (KeyError, ValueError):
                raise ValueError(
                    f"frame {quoted(text)} is not of the form file:line:function"
                ) from None
        return tuple(frames)
