"""The two files of a trace that is being recorded: its journal, and a note under its own name."""

import contextlib
import os

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.journal import SIGNATURE
from vmmem.lifetimes.writing import destination_status, named_descriptor, writing_text

# native/journal/format.h has the same two, and says why the journal has a name of its own.
SUFFIX = ".journal"
NOTE = (
    "vmmem trace, version 2: unfinished\n"
    "Its events are in the file beside this one whose name adds .journal. Keep the two together.\n"
)


def is_own_file(path: str) -> bool:
    """Whether a path is not a pipe, a device or a descriptor, which have no names beside them."""
    return not named_descriptor(path) and (os.path.isfile(path) or not destination_status(path))


def write_note(path: str) -> None:
    """Put the note in place of any earlier trace, so that a killed run is not mistaken for it."""
    journal = path + SUFFIX
    if os.path.lexists(journal):
        with open(os.open(journal, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            is_earlier = not os.path.islink(journal) and file.read(len(SIGNATURE)) in (
                SIGNATURE,
                b"",
            )
        if not is_earlier:
            raise InvalidValueError(
                f"{journal} exists and is not a journal, so it is not replaced; "
                "give the trace another name, or remove that file"
            )
    with writing_text(path) as text:
        text.write(NOTE)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(journal)


def remove_journal(path: str, descriptor: int) -> None:
    """Remove a saved trace's journal, unless a later run has taken its name."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path + SUFFIX), os.fstat(descriptor)):
            os.unlink(path + SUFFIX)
