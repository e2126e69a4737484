"""The stacks and labels that the page's script needs, cut down to a size that a browser can take.

A *holder* is a pair of a stack and a label. The script only ever adds up bytes by holder.
"""

import numpy as np

from vmmem.lifetimes.stacks import NATIVE_THREAD, Frame, Stack
from vmmem.lifetimes.table import Column
from vmmem.tracing.libraries import is_library_file
from vmmem.tracing.reporting.analysis import Analysis
from vmmem.tracing.reporting.wording import NO_STACK, printable

MOST_LABELS = 5_000
MOST_STACK_FRAMES = 1_000_000

_OTHER_LABELS = "(other labels)"
_NO_STACK = Frame(NO_STACK, 0, "")
_CALLERS_LEFT_OUT = Frame("(other frames left out)", 0, "")


class Holders:
    """Numbers the holders of a table's blocks.

    Where there are too many labels, the lightest become one. Where the stacks have too many frames
    in all, the lightest are cut to their lines. No bytes are lost either way.
    """

    numbers: Column
    """Each block's holder."""
    count: int

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._labels, label_numbers = self._kept_labels()
        self._stacks, stack_numbers = self._kept_stacks()
        pairs = stack_numbers * len(self._labels) + label_numbers
        distinct = np.sort(pairs)
        distinct = distinct[np.diff(distinct, prepend=-1) != 0]
        self.numbers, self.count = distinct.searchsorted(pairs), len(distinct)
        self._stack_of_holder, self._label_of_holder = np.divmod(distinct, len(self._labels))

    def _heaviest_first(self, groups: Column, count: int) -> Column:
        """Order groups of blocks by their bytes at the peak, at the end and on average together."""
        timeline = self._analysis.timeline
        presence = (timeline.freed - timeline.allocated) / len(timeline.steps)
        for moment in timeline.peak, timeline.end:
            presence[timeline.live_buffers(moment)] += 1
        weights = np.bincount(groups, presence * self._analysis.table.size, count)
        return np.argsort(-weights, kind="stable")

    def _kept_labels(self) -> tuple[list[str], Column]:
        labels, numbers = self._analysis.labels, self._analysis.label_numbers
        if len(labels) <= MOST_LABELS:
            return labels, numbers
        kept = np.union1d(self._heaviest_first(numbers, len(labels))[:MOST_LABELS], [0])
        renumbered = np.full(len(labels), len(kept))
        renumbered[kept] = np.arange(len(kept))
        return [*(labels[label] for label in kept), _OTHER_LABELS], renumbered[numbers]

    def _kept_stacks(self) -> tuple[list[tuple[Stack, int]], Column]:
        """The stacks, each with the depth of its line, and each block's index into them."""
        analysis, table = self._analysis, self._analysis.table
        stacks = list(zip(table.stacks, analysis.line_depths, strict=True))
        lengths = np.array([len(stack) for stack in table.stacks])
        if lengths.sum() <= MOST_STACK_FRAMES:
            return stacks, table.stack_numbers
        order = self._heaviest_first(table.stack_numbers, len(stacks))
        kept = order[np.cumsum(lengths[order]) <= MOST_STACK_FRAMES]
        renumbered = analysis.line_numbers + len(kept)
        renumbered[kept] = np.arange(len(kept))
        cut = [((line, _CALLERS_LEFT_OUT) if line else (), 0) for line in analysis.lines]
        return [*(stacks[stack] for stack in kept), *cut], renumbered[table.stack_numbers]

    def as_data(self) -> dict[str, object]:
        used, stack_of_holder = np.unique(self._stack_of_holder, return_inverse=True)
        stacks = [self._stacks[stack] for stack in used]
        number_of: dict[Frame, int] = {}
        numbered = [
            [number_of.setdefault(frame, len(number_of)) for frame in stack or [_NO_STACK]]
            for stack, _ in stacks
        ]
        return {
            "hasStacks": self._analysis.has_stacks,
            "holders": {"stack": stack_of_holder.tolist(), "label": self._label_of_holder.tolist()},
            "labels": list(map(printable, self._labels)),
            "stacks": numbered,
            "lineDepths": [depth for _, depth in stacks],
            "frames": list(map(self._frame_data, number_of)),
        }

    def _frame_data(self, frame: Frame) -> dict[str, str]:
        if frame in (_NO_STACK, _CALLERS_LEFT_OUT):
            kind = "unknown"
        elif frame.file == NATIVE_THREAD:
            kind = "native"
        else:
            kind = "library" if is_library_file(frame.file) else "own"
        name, source = self._analysis.names.describe(frame), self._analysis.source_text(frame)
        return {"kind": kind, "name": name, "source": source}
