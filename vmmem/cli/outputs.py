"""Decides whether a command may write to a path.

One forgotten word can turn a user's file into the output, as in ``run --trace app.py data.csv``.
So a command replaces a file only if it is empty, or begins as that command's own output does, and
never if it is one of the command's inputs. Commands check before their work, which would otherwise
be lost.
"""

import contextlib
import csv
import fcntl
import gzip
import io
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vmmem.errors import InvalidValueError
from vmmem.lifetimes import info
from vmmem.lifetimes.reading import Header
from vmmem.lifetimes.rows import ESCAPED_COLUMN
from vmmem.lifetimes.text import GZIP_MAGIC
from vmmem.lifetimes.writing import destination_status, named_descriptor

_HEAD_BYTES = 2**16
# A recording has no offsets or gaps. Until its process ends, it is not CSV but a binary file.
_TRACE_START = re.compile(
    rf"id,lower,upper,size(,alignment)?(,label)?(,{ESCAPED_COLUMN})?"
    rf"(,{info.FREED_COLUMN},{','.join(info.TIME_COLUMNS)})?"
    rf"(,{info.STACK_COLUMN},{info.FRAMES_COLUMN})?(,{info.INFO_COLUMN} version=2 [^,\n]*)?\r?\n"
    r"|vmmem trace, version 2: unfinished\n"
)
# How report.html begins. Pages from earlier releases must go on matching.
_REPORT_START = re.compile(
    r'<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*'
    r'<meta http-equiv="Content-Security-Policy" '
    r"content=\"default-src 'none'; img-src data:; style-src 'sha256-"
)


class Kind(NamedTuple):
    """A kind of output, and the test that recognises one by the start of its text."""

    name: str
    matches: Callable[[str], object]


def _is_plan(head: str) -> bool:
    header = Header(1, ",", next(csv.reader(io.StringIO(head, newline="")), []))
    return not header.missing and "offset" in header.fields


TRACE = Kind("a recorded trace", _TRACE_START.match)
PLAN = Kind("a plan", _is_plan)
STATS = Kind("a file from --stats", re.compile(r'{"time": [0-9.]+, "pid": ').match)
REPORT = Kind("a vmmem report", _REPORT_START.match)


def _head(path: str) -> str:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(GZIP_MAGIC):
        with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error):
            head = gzip.GzipFile(fileobj=io.BytesIO(head)).read1(_HEAD_BYTES)
    return head.decode("utf-8-sig", "replace")


def _is_among(status: os.stat_result, files: Iterable[str | int]) -> bool:
    for file in files:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(file)):
                return True
    return False


def _is_open_for_writing(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    except OSError:
        return False


def check(path: str, kind: Kind, inputs: Iterable[str | int] = ()) -> None:
    """Raise unless ``path`` can be written with no loss. ``inputs`` are paths or descriptors."""
    status, descriptor = destination_status(path), named_descriptor(path)
    if not os.path.basename(path) or (status and stat.S_ISDIR(status.st_mode)):
        raise InvalidValueError(f"{path!r} is a folder, not a file")
    if status and stat.S_ISBLK(status.st_mode):
        raise InvalidValueError(f"{path} is a disk, not a file")
    is_regular = status and stat.S_ISREG(status.st_mode)
    if status and is_regular and _is_among(status, inputs):
        raise InvalidValueError(
            f"{path}: the output would replace the trace or other input that this command is "
            "given; choose another name"
        )
    if descriptor:
        if not status or (
            descriptor.in_this_process and not _is_open_for_writing(descriptor.number)
        ):
            raise InvalidValueError(f"cannot write {path}: it is not open for writing")
    elif is_regular or not status:
        target = os.path.realpath(path)
        # An empty __init__.py still has a purpose.
        has_content = status and (status.st_size or target.endswith(".py"))
        if has_content and not kind.matches(_head(target)):
            raise InvalidValueError(
                f"{path} exists and is not {kind.name}, so it is not replaced; "
                "give the output another name, or remove that file"
            )
        if not os.access(os.path.dirname(target), os.W_OK | os.X_OK):
            raise InvalidValueError(f"cannot write {path}: its folder is missing or read-only")
