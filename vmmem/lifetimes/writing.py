"""Opens the files that vmmem writes.

A regular file is written whole or not at all: the text goes to a temporary file beside it, which
is then renamed. That would be wrong for a name such as ``/dev/stdout``. After ``>> log`` it is a
link to the log, and renaming over the log would lose its earlier lines. So a name that stands for
an open descriptor is appended to, and so is a pipe or a device.
"""

import contextlib
import gzip
import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_DESCRIPTOR_PATH = re.compile(r"(/proc/[^/]+)(?:/task/[0-9]+)?/fd/([0-9]{1,9})")
_MOST_LINKS = 40  # as many as Linux follows
# On a trace, the usual level of 6 takes five times as long, and saves only a tenth of the size.
_GZIP_LEVEL = 2


class NamedDescriptor(NamedTuple):
    number: int
    in_this_process: bool


def named_descriptor(path: str) -> NamedDescriptor | None:
    """The descriptor that a path such as ``/dev/stdout``, or a link to one, stands for."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        folder = os.path.realpath(folder)
        path = os.path.normpath(os.path.join(folder, name))
        if match := _DESCRIPTOR_PATH.fullmatch(path):
            return NamedDescriptor(int(match[2]), match[1] == os.path.realpath("/proc/self"))
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def destination_status(path: str) -> os.stat_result | None:
    """The status of the file that writing to ``path`` would change, or None if it would be new."""
    # The system finds nothing at absent/../file, but the rename goes to the resolved path.
    for spelling in path, os.path.realpath(path):
        with contextlib.suppress(FileNotFoundError):
            return os.stat(spelling)
    return None


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".vmmem-{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _flush_printed_text(descriptor: int) -> None:
    """What the program has already printed to the same file must come before our text."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent, closed or no file
            if os.path.sameopenfile(stream.fileno(), descriptor):
                stream.flush()


def _open_binary(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    descriptor = named_descriptor(path)
    if descriptor and descriptor.in_this_process:
        _flush_printed_text(descriptor.number)
        # Using the descriptor itself moves its position, so later output follows ours. One that
        # does not block is opened again instead, or a full pipe would make the write fail.
        if os.get_blocking(descriptor.number):
            return open(descriptor.number, "ab", closefd=False)
    status = destination_status(path)
    if descriptor or (status and not stat.S_ISREG(status.st_mode)):
        return open(path, "ab")
    return _replacing(path)


@contextlib.contextmanager
def writing_text(path: FilePath) -> Iterator[IO[str]]:
    """Open ``path`` for UTF-8 text, which is gzipped if the name ends in ``.gz``."""
    name = os.fspath(path)
    try:
        with contextlib.ExitStack() as stack:
            binary: Any = stack.enter_context(_open_binary(name))
            if name.lower().endswith(".gz"):
                binary = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, binary, mtime=0))
            text = io.TextIOWrapper(binary, "utf-8", "backslashreplace", newline="")
            yield text
            text.detach()
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
