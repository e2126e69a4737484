"""Turns a trace's names and figures into text that is safe in a page and in a terminal."""

import datetime
import functools
import os

from vmmem.lifetimes.stacks import NATIVE_THREAD, Frame
from vmmem.lifetimes.table import NO_TIME
from vmmem.tracing.libraries import is_library_file, name_within_library

LONGEST_TEXT = 200
NO_LABEL = "(no label)"
NO_STACK = "(no stack)"
_EPOCH = datetime.datetime(1970, 1, 1)


def printable(value: object) -> str:
    """``value`` on one short line, with an escape in place of each character that is not visible.

    Those include terminal controls, bidirectional controls and lone surrogates.
    """
    text = str(value)
    if len(text) > LONGEST_TEXT:
        text = text[:LONGEST_TEXT] + "…"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(nbytes: int, total: int) -> str:
    return f"{nbytes / max(total, 1):.1%}"


def wall_time(time: int, began: int) -> str:
    """Two times in microseconds since the epoch, as the first's date and its age in the trace."""
    if time == NO_TIME:
        return ""
    elapsed = f"{(time - began) / 1e6:,.3f} s in"
    try:
        date = _EPOCH + datetime.timedelta(microseconds=time)
    except OverflowError:
        return elapsed
    return f"{elapsed}, {date.isoformat(' ', 'milliseconds')} UTC"


class FrameNames:
    """Names frames briefly. The user's own files are named from the current folder, if in it."""

    def __init__(self) -> None:
        try:
            self._folder = os.path.join(os.getcwd(), "")
        except OSError:
            self._folder = ""
        self.file = functools.cache(self._file)

    def _file(self, file: str) -> str:
        if is_library_file(file):
            file = name_within_library(file)
        elif self._folder != "/":
            file = file.removeprefix(self._folder)
        # The end of a long path says more than its start.
        return printable(file if len(file) <= LONGEST_TEXT else "…" + file[1 - LONGEST_TEXT :])

    def place(self, frame: Frame) -> str:
        """The file and the line, as in ``train.py:12``."""
        if frame.file == NATIVE_THREAD:
            return "native thread"
        return self.file(frame.file) + (f":{frame.line}" if frame.line else "")

    def describe(self, frame: Frame) -> str:
        """The place and the function, as in ``train.py:12 in step``."""
        if not frame.function:
            return self.place(frame)
        joint = " " if frame.file == NATIVE_THREAD else " in "
        return self.place(frame) + joint + printable(frame.function)
