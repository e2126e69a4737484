"""The columns that version 2 of the format adds, and what it says about a trace as a whole.

Facts about the whole trace are kept in the name of an empty column. There they survive when rows
are sorted or deleted, a trace with no rows has them too, and other programs still see plain CSV.
"""

import re
from typing import NamedTuple

from vmmem.lifetimes.cells import quoted, whole_number

VERSION = 2
FREED_COLUMN = "vmmem_freed"
TIME_COLUMNS = ("vmmem_lower_us", "vmmem_upper_us")
STACK_COLUMN = "vmmem_stack"
FRAMES_COLUMN = "vmmem_frames"
INFO_COLUMN = "vmmem_info"


class Coverage(NamedTuple):
    """How much of a run a trace holds."""

    missed: int = 0
    """The number of allocations and frees that were left out. Steps keep their true numbers."""
    complete_from: int = 0
    """The trace has every block that is live at this step or later. Before it, it has only the
    blocks that are live at the peak, so live bytes are too low there, except at the peak itself."""
    ended: bool = True
    """False if the process was killed, crashed, or was still running."""

    def describe(self) -> list[str]:
        """A phrase for each thing that the trace lacks, to follow the words "the trace"."""
        phrases = []
        if not self.ended:
            phrases.append("is unfinished (its process was killed, crashed or is still running)")
        if self.missed:
            phrases.append(
                f"missed {self.missed:,} allocations and frees before step {self.complete_from:,}"
            )
        return phrases


class Info(NamedTuple):
    start_us: int
    """The moment that the columns of times count from, in microseconds since the Unix epoch."""
    coverage: Coverage

    def as_column_name(self) -> str:
        facts = {"version": VERSION, "start_us": self.start_us} | self.coverage._asdict()
        return " ".join([INFO_COLUMN, *(f"{key}={int(value)}" for key, value in facts.items())])


def is_info(column_name: str) -> bool:
    return re.sub(r"[\s-]+", "_", column_name.strip().lower()).startswith(INFO_COLUMN)


def parse_info(column_name: str) -> Info:
    """Unknown keys are ignored, so that a later release can add some without a new version."""
    facts = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", column_name.lower()))

    def number(key: str) -> int:
        if key not in facts:
            raise ValueError(f"the name of the column {INFO_COLUMN} has lost its {key}=")
        return whole_number(key, facts[key])

    if (version := number("version")) != VERSION:
        advice = "upgrade vmmem" if version > VERSION else "no release wrote that"
        raise ValueError(
            f"the file says that it has version {version} of the format, "
            f"and this release reads up to version {VERSION}; {advice}"
        )
    if (ended := number("ended")) > 1:
        raise ValueError(f"ended {quoted(facts['ended'])} is neither 1 nor 0")
    return Info(number("start_us"), Coverage(number("missed"), number("complete_from"), ended == 1))
