"""Standard output and standard error, either of which may be closed, full or a broken pipe."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

ERROR_STATUS = 2


def explain(error: Exception) -> str:
    """An error as one line for the user."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def _discard_output(stream: TextIO) -> None:
    """Python flushes the stream again at exit, and would report the same failure a second time."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def print_to_stderr(text: str, end: str = "\n") -> None:
    """If standard error cannot be written, there is nowhere to say so, and the text is dropped."""
    if sys.stderr:
        try:
            print(text, end=end, file=sys.stderr, flush=True)
        except OSError:
            _discard_output(sys.stderr)


class _CheckedOutput:
    """Wraps standard output, so that its errors name it, and writing to a closed one is an error.

    After one failure every call raises, because argparse ignores an error in printing its help.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._failure: tuple[int | None, str | None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        if not self._stream:
            self._failure = errno.EBADF, "it is closed"
        self._attempt(lambda stream: stream.write(text))

    def flush(self) -> None:
        self._attempt(lambda stream: stream.flush())

    def _attempt(self, action: Callable[[TextIO], object]) -> None:
        if self._stream and not self._failure:
            try:
                action(self._stream)
            except UnicodeEncodeError as error:
                self._failure = errno.EILSEQ, str(error)
            except OSError as error:
                self._failure = error.errno, error.strerror
                _discard_output(self._stream)
        if self._failure:
            raise OSError(*self._failure, "standard output")


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """Raise ``OSError`` if what is printed within the ``with`` block cannot be delivered."""
    output: Any = _CheckedOutput(sys.stdout)
    with contextlib.redirect_stdout(output):
        try:
            yield
        finally:
            output.flush()
