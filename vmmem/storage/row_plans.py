"""Expresses a copy between strided arrays as calls of the one copy that the CUDA driver has.

A call copies some *rows*: runs of consecutive bytes, all of one width, whose starts are a fixed
*pitch* apart on each side. So a call covers two dimensions, and it is repeated for the others.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

# Costs are in units of the time that a device needs for one more row, whatever its width. They are
# estimates of the order of magnitude, and only choose between ways that give the same result.
_CALL_COST = 500
_WAIT_COST = 4000
_HOST_BYTES_PER_COST = 32


class Axis(NamedTuple):
    """A dimension of both arrays, with their strides in bytes."""

    extent: int
    target: int
    src: int


class Plan(NamedTuple):
    starts: tuple[int, int]
    """Bytes from the first element to the first row, in the target and in the source."""

    width: int
    rows: Axis
    repeats: tuple[Axis, ...]

    @property
    def calls(self) -> int:
        return math.prod(axis.extent for axis in self.repeats)

    @property
    def cost(self) -> int:
        return self.calls * (_CALL_COST + self.rows.extent)

    def offsets(self) -> Iterator[tuple[int, int]]:
        """For each call, the bytes from the first element to its first row, on the two sides."""
        for steps in itertools.product(*(range(axis.extent) for axis in self.repeats)):
            target, src = self.starts
            for step, axis in zip(steps, self.repeats, strict=True):
                target, src = target + step * axis.target, src + step * axis.src
            yield target, src

    def row_by_row(self) -> "Plan":
        return self._replace(rows=_one_row(self.width), repeats=(*self.repeats, self.rows))


def host_cost(nbytes: int) -> int:
    """Of waiting for a device, and then rearranging the elements on the host."""
    return _WAIT_COST + nbytes // _HOST_BYTES_PER_COST


def _one_row(width: int) -> Axis:
    return Axis(1, width, width)


def _merge(axes: list[Axis]) -> list[Axis]:
    """Join the dimensions that one stride can step through on both sides."""
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.target, abs(axis.src))):
        extent, target, src = merged[-1] if merged else (0, 0, 0)
        if (axis.target, axis.src) == (extent * target, extent * src):
            merged[-1] = Axis(extent * axis.extent, target, src)
        else:
            merged.append(axis)
    return merged


def _with_width(starts: tuple[int, int], width: int, axes: list[Axis]) -> Plan:
    # The driver takes no pitch that is negative, or less than the width.
    usable = [axis for axis in axes if min(axis.target, axis.src) >= width]
    rows = max(usable, key=lambda axis: axis.extent, default=_one_row(width))
    return Plan(starts, width, rows, tuple(axis for axis in axes if axis is not rows))


@functools.lru_cache(maxsize=256)
def plan(
    shape: tuple[int, ...], target: tuple[int, ...], src: tuple[int, ...], element_bytes: int
) -> Plan:
    """The cheapest plan for two arrays that have elements, given their strides in elements."""
    target_start, src_start, axes = 0, 0, []
    for extent, target_stride, src_stride in zip(shape, target, src, strict=True):
        axis = Axis(extent, target_stride * element_bytes, src_stride * element_bytes)
        # Elements may be copied in any order, so each dimension is walked up the target. Where
        # the target repeats one element, only the last value needs to be written.
        if axis.target <= 0:
            target_start += (extent - 1) * axis.target
            src_start += (extent - 1) * axis.src
            axis = Axis(extent, -axis.target, -axis.src)
        if extent > 1 and axis.target:
            axes.append(axis)

    starts, axes = (target_start, src_start), _merge(axes)
    plans = [_with_width(starts, element_bytes, axes)]
    for index, axis in enumerate(axes):
        if axis.target == axis.src == element_bytes:
            others = axes[:index] + axes[index + 1 :]
            plans.append(_with_width(starts, axis.extent * element_bytes, others))
    return min(plans, key=lambda plan: plan.cost)


def dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Strides with the same order, signs and zeros but no gaps, which are cheapest to copy with."""
    dense, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(strides[dim]), -shape[dim])):
        if strides[dim]:
            dense[dim] = step if strides[dim] > 0 else -step
            step *= shape[dim]
    return tuple(dense)


def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Where the lowest and the highest element lie, counted in elements from the first."""
    lowest = highest = 0
    for extent, stride in zip(shape, strides, strict=True):
        if stride < 0:
            lowest += (extent - 1) * stride
        else:
            highest += (extent - 1) * stride
    return lowest, highest
