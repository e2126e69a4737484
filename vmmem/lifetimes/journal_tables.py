"""Turns a journal into a table, or into a CSV file with no table of it all in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.journal import (
    RECORD,
    Header,
    JournalFile,
    Reader,
    Records,
    read_header,
    with_right_checks,
)
from vmmem.lifetimes.rows import needs_escape
from vmmem.lifetimes.saving import Layout, save_parts
from vmmem.lifetimes.stacks import Stack
from vmmem.lifetimes.table import NO_OFFSET, Coverage, Lifetimes
from vmmem.lifetimes.writing import FilePath

# A part of a file has about _SAMPLE_STEP * _SAMPLES_IN_A_PART buffers.
_SAMPLE_STEP, _SAMPLES_IN_A_PART = 16, 4096
_SNAPSHOT_TRIES = 100


def _joined(pieces: Iterable[Records]) -> Records:
    return np.concatenate([np.empty(0, RECORD), *pieces])


def _blocks(records: Records, header: Header) -> Records:
    """One record for each block that the trace keeps, in order, as it stood at the header's step.

    A block that was live then ends at that step.
    """
    # A freed block may be in the ring, and in the table too. The record with its end comes first.
    order = np.lexsort((-records["upper"], records["lower"]))
    lower, upper = records["lower"][order], records["upper"][order]
    upper = np.where((upper == 0) | (upper > header.steps), header.steps, upper)
    is_at_peak = (lower <= header.peak_step) & (header.peak_step < upper)
    is_kept = (np.diff(lower, prepend=-1) > 0) & (lower < header.steps)
    is_kept &= (upper > header.complete_from) | is_at_peak | (upper == header.steps)
    blocks = records[order[is_kept]]
    blocks["upper"] = upper[is_kept]
    blocks["upper_time"][blocks["upper"] == header.steps] = header.latest_time
    return blocks


def _count_events(blocks: Records, header: Header) -> int:
    return len(blocks) + int(np.count_nonzero(blocks["upper"] < header.steps))


def _coverage(header: Header, events: int) -> Coverage:
    replaced = max(header.steps - events, 0)
    return Coverage(
        replaced + header.events_too_late,
        header.complete_from if replaced else 0,
        bool(header.ended and not header.error),
    )


class _TableMaker:
    """Makes tables that share one list of stacks."""

    def __init__(self, file: JournalFile, header: Header, coverage: Coverage) -> None:
        self._file, self._header, self._coverage = file, header, coverage
        self._stacks: list[Stack] = [()]
        self._index_of_stack: dict[Stack, int] = {(): 0}
        self._index_of_number: dict[int, int] = {}

    def _stack_index(self, number: int) -> int:
        if number not in self._index_of_number:
            # Two calls on one line are two stacks to the writer, and one here.
            stack = self._file.stack(number)
            index = self._index_of_stack.setdefault(stack, len(self._stacks))
            if index == len(self._stacks):
                self._stacks.append(stack)
            self._index_of_number[number] = index
        return self._index_of_number[number]

    def table(self, blocks: Records) -> Lifetimes:
        if np.any(blocks["size"] < 0) or np.any(blocks["alignment_log2"] > 61):
            raise self._file.damaged("a size or an alignment is out of range")
        numbers, places = np.unique(blocks["stack"], return_inverse=True)
        stack_numbers = np.array(list(map(self._stack_index, numbers.tolist())), np.int64)[places]
        numbers, places = np.unique(blocks["label"], return_inverse=True)
        labels = np.array(list(map(self._file.label, numbers.tolist())), object)[places].tolist()
        lower, upper, size, lower_time, upper_time = (
            blocks[name].copy() for name in ("lower", "upper", "size", "lower_time", "upper_time")
        )
        alignment = 1 << blocks["alignment_log2"].astype(np.int64)
        return Lifetimes._from_columns(
            list(map(str, blocks["ordinal"].tolist())),
            labels,
            (lower, upper, size, alignment, np.full(len(blocks), NO_OFFSET)),
            freed=upper < self._header.steps,
            lower_time=lower_time,
            upper_time=upper_time,
            stacks=self._stacks,
            stack_numbers=stack_numbers,
            coverage=self._coverage,
        )


def _snapshot(file: JournalFile) -> tuple[Header, Records]:
    """The ring of a running process may go round while it is read, and lose what was live."""
    for _ in range(_SNAPSHOT_TRIES):
        header = read_header(file.read, file.name)
        records = _joined(with_right_checks(file.records(chunk)) for chunk in file.chunks())
        complete_from = read_header(file.read, file.name).complete_from
        if complete_from < header.steps or complete_from == header.complete_from:
            return header._replace(complete_from=complete_from), records
    raise InvalidValueError(
        f"{file.name}: the journal changes faster than it can be read; give the recording more "
        "room, or read it once it has ended"
    )


def read_journal(read: Reader, name: str) -> Lifetimes:
    """The table as of the call, even if the journal is still being written."""
    file = JournalFile(read, name)
    header, records = _snapshot(file)
    blocks = _blocks(records, header)
    del records
    coverage = _coverage(header, _count_events(blocks, header))
    if coverage.missed > header.events_too_late and not header.complete_from:
        raise file.damaged("some of its blocks are missing")
    return _TableMaker(file, header, coverage).table(blocks)


class _Parts:
    """The blocks of a journal that no longer changes, in order, a bounded number at a time.

    Records lie in the order of their frees. So each part is a range of first steps, and is gathered
    from the chunks that reach into that range.
    """

    def __init__(self, file: JournalFile, header: Header) -> None:
        self._file, self._header = file, header
        self._reaches: list[tuple[int, int, int]] = []
        samples = [np.empty(0, np.int64)]
        for chunk in file.chunks():
            if len(lower := np.sort(with_right_checks(file.records(chunk))["lower"])):
                self._reaches.append((chunk, int(lower[0]), int(lower[-1])))
                samples.append(lower[::_SAMPLE_STEP].copy())
        bounds = np.sort(np.concatenate(samples))[_SAMPLES_IN_A_PART::_SAMPLES_IN_A_PART]
        self._bounds = sorted({0, *bounds.tolist()})

    def _gather(self, start: int, end: int) -> Iterator[Records]:
        for chunk, first, last in self._reaches:
            if first < end and start <= last:
                records = self._file.records(chunk)
                lower = records["lower"]
                yield with_right_checks(records[(start <= lower) & (lower < end)])

    def __iter__(self) -> Iterator[Records]:
        for start, end in itertools.pairwise([*self._bounds, self._header.steps]):
            yield _blocks(_joined(self._gather(start, end)), self._header)


def save_journal(read: Reader, name: str, path: FilePath) -> tuple[int, Coverage]:
    """Save a journal that has stopped. Returns the number of buffers, and the coverage."""
    file, header = JournalFile(read, name), read_header(read, name)._replace(ended=True)
    parts = _Parts(file, header)
    buffers = events = 0
    aligned = labelled = escaped = stacked = False
    for blocks in parts:
        buffers += len(blocks)
        events += _count_events(blocks, header)
        aligned |= bool(blocks["alignment_log2"].any())
        stacked |= bool(blocks["stack"].any())
        labels = list(map(file.label, np.unique(blocks["label"]).tolist()))
        labelled |= any(labels)
        escaped |= any(map(needs_escape, labels))
    coverage = _coverage(header, events)
    layout = Layout(
        alignment=aligned,
        label=labelled,
        offset=False,
        gaps=False,
        escaped=escaped,
        recorded=True,
        stacks=stacked,
    )
    save_parts(path, map(_TableMaker(file, header, coverage).table, parts), layout)
    return buffers, coverage
