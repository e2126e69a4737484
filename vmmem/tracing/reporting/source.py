"""Reads the text of the lines that a trace names.

A trace may come from someone else, and so may name any file. Only regular Python files of modest
size are read.
"""

import importlib.util
import os
import stat

from vmmem.lifetimes.stacks import Frame
from vmmem.lifetimes.table import NO_TIME
from vmmem.tracing.reporting.wording import printable

LARGEST_FILE = 2 * 2**20


class SourceFiles:
    """The source files as they were at ``began``, a time in microseconds or ``NO_TIME``."""

    def __init__(self, began: int) -> None:
        self._began = began
        self._real_paths: dict[str, str] = {}
        self._lines: dict[str, list[str] | None] = {}

    def text(self, frame: Frame) -> str:
        """The text of the frame's line, or "" if it cannot be shown."""
        if frame.file not in self._real_paths:
            self._real_paths[frame.file] = _real_python_path(frame.file)
        path = self._real_paths[frame.file]
        if path not in self._lines:
            self._lines[path] = self._read(path)
        lines = self._lines[path] or []
        if not 0 < frame.line <= len(lines):
            return ""
        return printable(lines[frame.line - 1].strip().replace("\t", " "))

    @property
    def changed(self) -> list[str]:
        """The files whose text was asked for, but which changed after the trace began."""
        return [file for file, path in self._real_paths.items() if self._lines[path] is None]

    def _read(self, path: str) -> list[str] | None:
        """The file's lines, which are none if it is unreadable. None means that it has changed."""
        try:
            # Merely opening a device or a pipe can have effects, so the file is checked first.
            if not _is_modest(os.stat(path)):
                return []
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                data, status = file.read(LARGEST_FILE) or b"", os.fstat(file.fileno())
            if not _is_modest(status):
                return []
            # Moving an older file into place keeps its mtime, and shows only in its ctime.
            changed_at = max(status.st_mtime_ns, status.st_ctime_ns) // 1000
            if self._began != NO_TIME and changed_at > self._began:
                return None
            return importlib.util.decode_source(data).split("\n")
        except (OSError, SyntaxError, ValueError, LookupError):
            return []


def _real_python_path(file: str) -> str:
    """The path without links, or "" unless it is a Python file's.

    A relative path is refused, because the trace does not say which folder it starts from.
    """
    if not (os.path.isabs(file) and file.endswith(".py")):
        return ""
    try:
        path = os.path.realpath(file)
    except (OSError, ValueError):
        return ""
    return path if path.endswith(".py") else ""


def _is_modest(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_FILE
