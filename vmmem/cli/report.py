"""Show which lines hold a trace's memory, as an HTML page or as text."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from vmmem import tracing
from vmmem.cli import arguments, outputs
from vmmem.errors import InvalidValueError

if TYPE_CHECKING:
    from vmmem.tracing.reporting.timeline import Timeline

_DEFAULT_PAGE = "report.html"
_DEFAULT_LINES = 10


def _line_count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (count := int(text)) >= 1:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")


def _when(text: str) -> str | int | float:
    """A moment's name, or a step as an int, or seconds as a float."""
    if text in ("peak", "end"):
        return text
    with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
        if text.endswith("s"):
            return arguments.seconds(text)
        if (step := int(text.replace(",", ""))) >= 0:
            return step
    raise argparse.ArgumentTypeError(f"{text!r} is not peak, end, a step, or seconds such as 2.5s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT.html", help=f"default: {_DEFAULT_PAGE}, or none with --text"
    )
    parser.add_argument(
        "--text", action="store_true", help="print the top lines at the peak and at the end"
    )
    parser.add_argument(
        "--lines",
        type=_line_count,
        metavar="N",
        help=f"with --text, how many to print for each moment (default: {_DEFAULT_LINES})",
    )
    parser.add_argument(
        "--at",
        type=_when,
        action="append",
        metavar="WHEN",
        help="with --text, the moment to print: peak, end, a step, or seconds from the first "
        "event, such as 2.5s; may be repeated",
    )
    parser.add_argument(
        "--no-source", action="store_true", help="name the lines, but do not quote their text"
    )


def _named_moment(timeline: "Timeline", when: str | int | float) -> tuple[str, int]:
    if isinstance(when, str):
        return f"Live at the {when}", timeline.peak if when == "peak" else timeline.end
    if isinstance(when, int):
        return f"Live at step {when:,}", timeline.moment_at_step(when)
    return f"Live at {when:g} s", timeline.moment_after(when)


def execute(args: argparse.Namespace) -> int:
    # Importing these here keeps them from delaying the start of every other command.
    from vmmem.tracing.reporting import write_page
    from vmmem.tracing.reporting.analysis import Analysis
    from vmmem.tracing.reporting.terminal import render_text

    if not args.text and (args.lines or args.at):
        raise InvalidValueError("--lines and --at need --text")
    page = _DEFAULT_PAGE if args.output is None and not args.text else args.output
    if page is not None:
        outputs.check(page, outputs.REPORT, [args.file])
    analysis = Analysis(tracing.load(args.file), source=not args.no_source)
    if args.text:
        moments = [_named_moment(analysis.timeline, when) for when in args.at or ("peak", "end")]
        text = render_text(analysis, moments, args.lines or _DEFAULT_LINES)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if page is not None:
        write_page(analysis, page, os.path.basename(args.file))
    return 0
