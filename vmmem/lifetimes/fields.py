"""Checks the buffers that a program gives to a table, and turns their fields into columns."""

import numbers
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.lifetimes.cells import LARGEST_NUMBER
from vmmem.lifetimes.gaps import Gap, gap_rows, gaps_in_field
from vmmem.lifetimes.lifetime import Lifetime
from vmmem.lifetimes.stacks import Frame, Stack

NO_OFFSET = -1
NO_TIME = -1
# The last microsecond of the year 9999. Later times cannot be shown as dates.
LATEST_TIME = 253_402_300_800 * 10**6 - 1


def as_lifetime(buffer: Any, index: int) -> Lifetime:
    try:
        if isinstance(buffer, str | bytes):
            raise TypeError
        if isinstance(buffer, Lifetime):
            lifetime = buffer
        else:
            lifetime = Lifetime(**buffer) if isinstance(buffer, Mapping) else Lifetime(*buffer)
        hash(lifetime.id)
    except TypeError:
        raise InvalidTypeError(
            f"buffers[{index}] must be a Lifetime, or a tuple or a dict of its fields, "
            f"got {buffer!r}"
        ) from None
    return lifetime


def _wrong_type(buffer: Lifetime, field: str, wanted: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"buffer {buffer.id!r}: {field} must be {wanted}, got {getattr(buffer, field)!r}"
    )


def number_in(buffer: Lifetime, field: str) -> int:
    value = getattr(buffer, field)
    if value is None and field == "offset":
        return NO_OFFSET
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise _wrong_type(buffer, field, "an integer")
    if not 0 <= (number := operator.index(value)) <= LARGEST_NUMBER:
        problem = "negative" if number < 0 else "too large"
        raise InvalidValueError(f"buffer {buffer.id!r}: {field} is {problem}")
    return number


def _microseconds(buffer: Lifetime, field: str) -> int:
    if (seconds := getattr(buffer, field)) is None:
        return NO_TIME
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise _wrong_type(buffer, field, "seconds since the Unix epoch, or None")
    if seconds < 0 or not seconds < LATEST_TIME // 10**6:
        raise InvalidValueError(
            f"buffer {buffer.id!r}: {field} is not between the years 1970 and 9999"
        )
    return round(float(seconds) * 1e6)


def _freed(buffer: Lifetime) -> bool:
    if not isinstance(buffer.freed, bool | np.bool_):
        raise _wrong_type(buffer, "freed", "True or False")
    return buffer.freed


def _stack(buffer: Lifetime) -> Stack:
    try:
        stack = tuple(Frame(file, operator.index(line), name) for file, line, name in buffer.stack)
        if all(
            isinstance(file, str) and isinstance(name, str) and abs(line) <= LARGEST_NUMBER
            for file, line, name in stack
        ):
            return stack
    except (TypeError, ValueError):
        pass
    raise _wrong_type(buffer, "stack", "a sequence of (file, line, function)")


def _stack_columns(buffers: Sequence[Lifetime]) -> dict[str, Any]:
    distinct: dict[Stack, int] = {(): 0}
    # Many buffers share one stack object, which can be too deep to check again for each.
    by_identity: dict[int, int] = {}
    for buffer in buffers:
        if id(buffer.stack) not in by_identity:
            by_identity[id(buffer.stack)] = distinct.setdefault(_stack(buffer), len(distinct))
    stack_numbers = [by_identity[id(buffer.stack)] for buffer in buffers]
    return {"stacks": list(distinct), "stack_numbers": stack_numbers}


def _given_gaps(
    buffers: Sequence[Lifetime], complaints: list[str]
) -> Iterator[tuple[int, list[Gap]]]:
    for index, buffer in enumerate(buffers):
        try:
            yield index, gaps_in_field(buffer.gaps)
        except (TypeError, ValueError) as error:
            complaints.append(f"buffer {buffer.id!r}: its gaps count as occupied: {error}")


def extra_columns(buffers: Sequence[Lifetime], numbers: Sequence[list[int]]) -> dict[str, Any]:
    """The rest of a table's attributes. ``numbers`` begins with lower, upper and size."""
    complaints: list[str] = []
    gaps = gap_rows(_given_gaps(buffers, complaints), *numbers[:3])
    # This is no error, because programs have always been allowed to put any object there.
    if complaints:
        warnings.warn(complaints[0], RuntimeWarning, stacklevel=3)
    return _stack_columns(buffers) | {
        "gaps": gaps,
        "freed": list(map(_freed, buffers)),
        "lower_time": [_microseconds(buffer, "lower_time") for buffer in buffers],
        "upper_time": [_microseconds(buffer, "upper_time") for buffer in buffers],
    }
