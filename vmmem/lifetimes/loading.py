"""Opens a trace or a plan, whether it is a CSV file or a journal."""

import functools
import gzip
import os
import warnings
import zlib

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.journal import SIGNATURE
from vmmem.lifetimes.journal_names import NOTE, SUFFIX
from vmmem.lifetimes.journal_tables import read_journal
from vmmem.lifetimes.reading import Sheet
from vmmem.lifetimes.table import Lifetimes
from vmmem.lifetimes.text import GZIP_MAGIC, TextFile
from vmmem.lifetimes.writing import FilePath

_NOTE_START = NOTE.partition("\n")[0].encode()


def _start_of(path: str) -> bytes:
    """It is empty for a pipe, which could not be read a second time."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        start = os.pread(file.fileno(), len(_NOTE_START), 0)
        try:
            return gzip.open(file).read(len(_NOTE_START)) if start.startswith(GZIP_MAGIC) else start
        except (EOFError, gzip.BadGzipFile, zlib.error):
            return b""


def _journal_for(path: str) -> str | None:
    start = _start_of(path)
    if start.startswith(SIGNATURE):
        return path
    names = path + SUFFIX, os.path.realpath(path) + SUFFIX
    journal = next((name for name in names if _start_of(name).startswith(SIGNATURE)), None)
    if start == _NOTE_START and not journal:
        raise InvalidValueError(
            f"{path}: this trace was not finished, and its journal, {names[0]}, is missing"
        )
    if journal and start != _NOTE_START and os.path.exists(path):
        warnings.warn(
            f"{journal} holds a run that did not replace {path}; give that name to read it",
            RuntimeWarning,
            stacklevel=4,
        )
        return None
    return journal


def open_trace(path: FilePath) -> Sheet | Lifetimes:
    """A CSV file is returned as its cells, for a caller that must copy them."""
    if not (journal := _journal_for(os.fsdecode(path))):
        return Sheet(TextFile.read(path))
    with open(journal, "rb") as file:
        return read_journal(functools.partial(os.pread, file.fileno()), journal)


def load(path: FilePath) -> Lifetimes:
    """Read a trace or a plan, plain or gzipped, or the trace of a run that has not ended.

    Anything wrong in it raises :class:`~vmmem.InvalidValueError`, with the line and the cause.
    """
    opened = open_trace(path)
    return opened.lifetimes() if isinstance(opened, Sheet) else opened
