"""Give each buffer of a trace an offset in one block of memory."""

import argparse
import contextlib
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from vmmem import planning
from vmmem.cli import arguments, outputs
from vmmem.cli.console import print_to_stderr
from vmmem.errors import InvalidValueError
from vmmem.lifetimes.loading import open_trace
from vmmem.lifetimes.reading import Sheet
from vmmem.lifetimes.rows import ESCAPED_COLUMN, cell_text, escape_rows, is_formula, print_rows
from vmmem.lifetimes.table import Lifetimes
from vmmem.lifetimes.writing import writing_text
from vmmem.planning.plans import DEFAULT_TIME_LIMIT
from vmmem.sizes import describe_size, format_size

_EXIT_STATUS = {
    planning.Status.FITS: 0,
    planning.Status.CANNOT_FIT: 1,
    planning.Status.OUT_OF_TIME: 3,
}
# A row with none of these characters has nothing to strip, quote or escape.
_NOT_PLAIN = re.compile(r"[^\w,./:\n]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    add = parser.add_argument
    add("--capacity", type=arguments.size, metavar="SIZE", help="stop at a plan that fits this")
    add(
        "--alignment",
        type=arguments.positive_size,
        default=1,
        metavar="SIZE",
        help="round all offsets and sizes to a multiple of this",
    )
    add(
        "--time-limit",
        type=arguments.seconds,
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help="default: %(default)g",
    )
    add("-o", "--output", metavar="OUT.csv", help="default: standard output")
    add("--json", action="store_true", help="print the result and the offsets as JSON instead")
    parser.epilog = (
        "It exits with 1 if nothing can fit, 2 for bad input, and 3 if time ran out first."
    )


def _excess(size: int, lower_bound: int) -> str:
    if size == lower_bound:
        return "at the lower bound"
    return f"{format_size(size - lower_bound)} ({size / lower_bound - 1:.2%}) over the lower bound"


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[planning.Progress], None] | None]:
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        if text != shown:
            print_to_stderr(f"\r{text}\033[K", end="")
        shown = text

    def update(now: planning.Progress) -> None:
        show(f"{now.seconds:.1f} s: {format_size(now.size)}, {_excess(now.size, now.lower_bound)}")

    try:
        yield update if sys.stderr and sys.stderr.isatty() else None
    finally:
        show("")


def _verdict(plan: planning.Plan, capacity: int | None) -> str:
    proof = "proved optimal" if plan.optimal else "not proved optimal"
    size = f"{describe_size(plan.size)}, {_excess(plan.size, plan.lower_bound)}, {proof}"
    if plan.fits:
        return f"{len(plan.buffers):,} buffers fit in {size}"
    room = describe_size(capacity or 0)
    if plan.status is planning.Status.CANNOT_FIT:
        return f"cannot fit in {room}. The best plan found needs {size}"
    return f"ran out of time before fitting {room}. The best plan found needs {size}"


def _header_with_offset(sheet: Sheet) -> list[str]:
    # The names of the user's own columns are never read back, so they need no mark.
    given = (cell.strip() for cell in sheet.header.cells)
    header = ["'" + name if is_formula(name) else name for name in given]
    place = sheet.places.get("offset", len(header))
    header[place : place + 1] = ["offset"]
    return header


def _rows_with_offsets(sheet: Sheet, plan: planning.Plan) -> tuple[list[str], Iterator[list[str]]]:
    """The input's header and rows, with the plan's offsets, and escaped for spreadsheets."""
    places, fields = sheet.places, sheet.header.fields
    names = [places[field] for field in ("id", "label") if field in places]
    others = [place for place, field in enumerate(fields) if not field]
    offset_at = places.get("offset", len(fields))

    def with_offset(cells: list[str], offset: object) -> list[str]:
        cells[offset_at : offset_at + 1] = [str(offset)]
        return cells

    def plain_rows() -> Iterator[list[str]]:
        for (_, cells), offset in zip(sheet.rows(), plan.buffers.offset.tolist(), strict=True):
            escaped = sheet.is_escaped(cells)
            for place in names:
                cells[place] = cell_text(cells[place], escaped)
            for place in others if escaped else ():
                if cells[place].lstrip().startswith("'"):
                    cells[place] = cell_text(cells[place], escaped)
            yield with_offset(cells, offset)

    header = _header_with_offset(sheet)
    if ESCAPED_COLUMN in places:
        return header, escape_rows(plain_rows(), names, others, places[ESCAPED_COLUMN])
    if plan.buffers._needs_escapes() or (
        others and any(is_formula(cells[place]) for _, cells in sheet.rows() for place in others)
    ):
        return [*header, ESCAPED_COLUMN], escape_rows(plain_rows(), names, others, len(header))
    return header, plain_rows()


def _batches_of_lines(sheet: Sheet) -> Iterator[list[str]]:
    file = sheet._below_header()
    return iter(lambda: file.readlines(2**18), [])


def _lines_can_be_copied(sheet: Sheet, rows: int) -> bool:
    """Whether each line is one buffer's row, and only needs an offset added to its end."""
    if sheet.header.delimiter != "," or {"offset", ESCAPED_COLUMN} & sheet.places.keys():
        return False
    for lines in _batches_of_lines(sheet):
        commas = set(map(str.count, lines, itertools.repeat(",")))
        if commas != {len(sheet.header.cells) - 1} or _NOT_PLAIN.search("".join(lines)):
            return False
        rows -= len(lines)
    return rows == 0


def _print_plan(file: IO[str], sheet: Sheet, plan: planning.Plan) -> None:
    if not _lines_can_be_copied(sheet, len(plan.buffers)):
        print_rows(file, *_rows_with_offsets(sheet, plan))
        return
    # Taking each row apart would cost several seconds for a million buffers.
    print_rows(file, _header_with_offset(sheet), [])
    offsets = iter(plan.buffers.offset.tolist())
    for lines in _batches_of_lines(sheet):
        file.write("".join([f"{line.rstrip()},{next(offsets)}\n" for line in lines]))


def _write_plan(source: Sheet | Lifetimes, plan: planning.Plan, output: str | None) -> None:
    if not isinstance(source, Sheet):  # A journal has no cells to copy.
        source._with(offset=plan.buffers.offset).save(output or "/dev/stdout")
    elif output:
        with writing_text(output) as file:
            _print_plan(file, source, plan)
    else:
        _print_plan(sys.stdout, source, plan)


def execute(args: argparse.Namespace) -> int:
    if args.output is not None:
        outputs.check(args.output, outputs.PLAN, [args.file])
    start = time.monotonic()
    source = open_trace(args.file)
    buffers = source.lifetimes() if isinstance(source, Sheet) else source
    seconds = max(args.time_limit - (time.monotonic() - start), 0)
    try:
        with _progress_line() as progress:
            plan = planning.plan(
                buffers, args.capacity, seconds, alignment=args.alignment, progress=progress
            )
    except InvalidValueError as error:
        raise InvalidValueError(f"{args.file}: {error}") from None

    if plan.fits and (args.output or not args.json):
        _write_plan(source, plan, args.output)
    if args.json:
        fields = "status", "fits", "size", "lower_bound", "optimal", "offsets"
        print(
            json.dumps({"capacity": args.capacity} | {name: getattr(plan, name) for name in fields})
        )
    sys.stdout.flush()  # so that a failure is reported instead of the verdict
    if limits := buffers.coverage.describe():
        print_to_stderr(f"vmmem plan: the trace {' and '.join(limits)}")
    print_to_stderr(f"vmmem plan: {_verdict(plan, args.capacity)}")
    return _EXIT_STATUS[plan.status]
