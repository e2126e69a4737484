"""Works out who holds a trace's memory at one moment. The page and the text both report this."""

import functools
from typing import NamedTuple

import numpy as np

from vmmem.lifetimes.stacks import Frame, Stack
from vmmem.lifetimes.table import NO_TIME, Column, Lifetimes
from vmmem.sizes import format_size
from vmmem.tracing.libraries import is_library_file
from vmmem.tracing.reporting.source import SourceFiles
from vmmem.tracing.reporting.sums import Sums
from vmmem.tracing.reporting.timeline import Timeline
from vmmem.tracing.reporting.wording import (
    NO_LABEL,
    NO_STACK,
    FrameNames,
    counted,
    printable,
    wall_time,
)

_MOST_DETAILS = 3


class Row(NamedTuple):
    """What one line, one label or one library frame holds at a moment."""

    name: str
    nbytes: int
    blocks: int
    source: str = ""
    within: tuple["Row", ...] = ()
    """For a line, the innermost library frames that allocated the most for it."""
    labels: str = ""
    """For a line, the labels of most of its bytes."""


class Holdings(NamedTuple):
    """The top rows at one moment. A last row holds the rest, so each list adds up to the whole."""

    nbytes: int
    blocks: int
    lines: list[Row]
    labels: list[Row]


class Analysis:
    """A table with its moments, and with each block's label and line as a number.

    A block's *line* is its innermost frame that is the user's own, or else its innermost frame.
    """

    labels: list[str]
    """The distinct labels. The first is the empty one."""
    label_numbers: Column
    """Each block's index into ``labels``."""
    lines: list[Frame | None]
    """The distinct lines. The first is None, for blocks with no stack."""
    line_numbers: Column
    """Each stack's index into ``lines``."""
    line_depths: list[int]
    """How many library frames each stack has beneath its line."""

    def __init__(self, table: Lifetimes, *, source: bool = True) -> None:
        self.table, self.timeline, self.names = table, Timeline(table), FrameNames()
        self._source = SourceFiles(self.timeline.began) if source else None
        self.has_stacks = bool(table.stack_numbers.any())

        self.labels = list({"": None} | dict.fromkeys(table.labels))
        number_of_label = {label: number for number, label in enumerate(self.labels)}
        self.label_numbers = np.fromiter(
            map(number_of_label.__getitem__, table.labels), np.int64, len(table)
        )

        is_library = functools.cache(is_library_file)

        def line_depth(stack: Stack) -> int:
            return next((n for n, frame in enumerate(stack) if not is_library(frame.file)), 0)

        self.line_depths = list(map(line_depth, table.stacks))
        number_of_line: dict[Frame | None, int] = {None: 0}
        self.line_numbers = np.array(
            [
                number_of_line.setdefault(stack[depth] if stack else None, len(number_of_line))
                for stack, depth in zip(table.stacks, self.line_depths, strict=True)
            ]
        )
        self.lines = list(number_of_line)

    def source_text(self, frame: Frame) -> str:
        return self._source.text(frame) if self._source else ""

    def when(self, moment: int) -> str:
        """A moment's step, and its wall time if the trace has that."""
        time = wall_time(int(self.timeline.times(np.array([moment]))[0]), self.timeline.began)
        return f"step {self.timeline.steps[moment]:,}" + (time and f", {time}")

    def holdings(self, moment: int, most_rows: int) -> Holdings:
        live, label_count = self.timeline.live_buffers(moment), len(self.labels)
        pairs = self.table.stack_numbers[live] * label_count + self.label_numbers[live]
        by_pair = Sums.of_blocks(pairs, self.table.size[live])
        # Sorted by line, each line's pairs of a stack and a label are one slice.
        by_pair = by_pair.rows(np.argsort(self.line_numbers[by_pair.keys // label_count]))
        lines_of_pairs = self.line_numbers[by_pair.keys // label_count]
        by_line = by_pair.regrouped(lines_of_pairs)
        by_label = by_pair.regrouped(by_pair.keys % label_count)

        lines = []
        for line, nbytes, blocks in by_line.largest(most_rows):
            own_pairs = by_pair.rows(slice(*lines_of_pairs.searchsorted([line, line + 1])))
            frame = self.lines[line]
            lines.append(
                Row(
                    self.names.describe(frame) if frame else NO_STACK,
                    nbytes,
                    blocks,
                    self.source_text(frame) if frame else "",
                    self._library_frames(own_pairs.regrouped(own_pairs.keys // label_count)),
                    self._name_labels(own_pairs.regrouped(own_pairs.keys % label_count)),
                )
            )
        labels = [
            Row(printable(self.labels[label]) or NO_LABEL, nbytes, blocks)
            for label, nbytes, blocks in by_label.largest(most_rows)
        ]
        return Holdings(
            int(by_pair.nbytes.sum()),
            len(live),
            _with_the_rest(lines, by_line, "more line"),
            _with_the_rest(labels, by_label, "more label"),
        )

    def _library_frames(self, by_stack: Sums) -> tuple[Row, ...]:
        beneath = by_stack.rows(np.flatnonzero([self.line_depths[s] for s in by_stack.keys]))
        number_of: dict[Frame, int] = {}
        innermost = (self.table.stacks[stack][0] for stack in beneath.keys)
        numbers = np.array([number_of.setdefault(frame, len(number_of)) for frame in innermost])
        frames = list(number_of)
        return tuple(
            Row(self.names.describe(frames[frame]), nbytes, blocks)
            for frame, nbytes, blocks in beneath.regrouped(numbers).largest(_MOST_DETAILS)
        )

    def _name_labels(self, by_label: Sums) -> str:
        labelled = by_label.rows(np.flatnonzero(by_label.keys))
        names = [printable(self.labels[label]) for label, _, _ in labelled.largest(_MOST_DETAILS)]
        others = len(labelled.keys) - len(names)
        return ", ".join(names) + (f" and {others:,} more" if others else "")

    def coverage_warning(self) -> str:
        """What the trace lacks, and what that means for the figures. It may be empty."""
        coverage = self.table.coverage
        if not (lacks := coverage.describe()):
            return ""
        sentences = [f"The trace {' and '.join(lacks)}."]
        if coverage.missed:
            sentences.append("The figures are exact for the peak, and from that step on.")
        if not coverage.ended:
            sentences.append("The end is the last moment that was recorded.")
        return " ".join(sentences)

    @property
    def end_is_unknown(self) -> bool:
        """Whether blocks may have been live at the end, though none is marked as never freed.

        The first version of the file format has no such mark. Its traces end all those blocks at
        one last step, and have no times and no stacks.
        """
        timeline = self.timeline
        is_plain = timeline.began == NO_TIME and not self.has_stacks and self.table.freed.all()
        return bool(is_plain and np.count_nonzero(timeline.freed == timeline.end) > 1)

    def nothing_live(self, moment: int) -> str:
        """What to say of a moment with no blocks."""
        if moment != self.timeline.end or not self.end_is_unknown:
            return "No block is live."
        last = self.table.size[self.timeline.freed == moment]
        return (
            f"The file marks no block as never freed. Its last step ends {len(last):,} blocks of "
            f"{format_size(int(last.sum()))} in all."
        )

    def hints(self) -> list[str]:
        """Why some lines or their text are missing. Call this after all source text is read."""
        if len(self.table) and not self.has_stacks:
            return [
                "The trace has no stacks, so blocks are grouped by label. To see lines, record "
                "with vmmem run --trace FILE --stacks, or with tracing.record(stacks=True)."
            ]
        if self._source and (changed := self._source.changed):
            names = ", ".join(map(self.names.file, sorted(changed, key=is_library_file)[:3]))
            return [
                f"No source text is shown from {counted(len(changed), 'file')} that changed after "
                f"the trace began: {names}{' and others' if len(changed) > 3 else ''}."
            ]
        return []


def _with_the_rest(top: list[Row], whole: Sums, noun: str) -> list[Row]:
    if not (others := len(whole.keys) - len(top)):
        return top
    nbytes = int(whole.nbytes.sum()) - sum(row.nbytes for row in top)
    blocks = int(whole.blocks.sum()) - sum(row.blocks for row in top)
    return [*top, Row(f"({counted(others, noun)})", nbytes, blocks)]
