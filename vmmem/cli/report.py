"""Write an HTML page that shows where a trace's memory goes."""

import argparse
import os

from vmmem import tracing
from vmmem.cli import arguments, outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="OUT.html", help="default: report.html"
    )


def execute(args: argparse.Namespace) -> int:
    outputs.check(args.output, outputs.REPORT, [args.file])
    tracing.report(tracing.load(args.file), args.output, title=os.path.basename(args.file))
    return 0
