"""The Python stacks that allocated a trace's blocks."""

from typing import NamedTuple, TypeAlias

NATIVE_THREAD = "<native thread>"


class Frame(NamedTuple):
    """One call in a stack.

    A block from a thread with no Python frames has one frame, whose file is ``"<native thread>"``
    and whose function is the thread's name.
    """

    file: str
    """The source file's path, or a name such as ``"<string>"``."""
    line: int
    """The line that was running, or 0 if it is not known."""
    function: str
    """The function's name."""


# The innermost frame comes first.
Stack: TypeAlias = tuple[Frame, ...]
