"""Say what a trace would reserve, and whether it fits a limit."""

import argparse

from vmmem import tracing
from vmmem.cli import arguments
from vmmem.sizes import describe_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    parser.add_argument("--allocator", choices=("pooled", "naive"), default="pooled")
    parser.add_argument(
        "--limit", type=arguments.size, metavar="SIZE", help="the most that it may reserve"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda:0 (default: cpu)")


def execute(args: argparse.Namespace) -> int:
    buffers = tracing.load(args.file)
    result = tracing.replay(buffers, args.allocator, limit=args.limit, device=args.device)
    print(f"buffers        {len(buffers):,}")
    if limits := buffers.coverage.describe():
        print(f"note           the trace {' and '.join(limits)}, so the run may have needed more")
    print(f"peak live      {describe_size(buffers.peak_live_bytes)}")
    if not result.failed:
        print(f"peak reserved  {describe_size(result.peak_reserved_bytes)}")
        if args.limit is not None:
            print(f"fits in        {describe_size(args.limit)}")
        return 0
    if args.limit is not None:
        unbounded = tracing.replay(buffers, args.allocator, device=args.device)
        if unbounded.fits:
            print(f"peak reserved  {describe_size(unbounded.peak_reserved_bytes)} with no limit")
    print(
        f"does not fit: there is no room for buffer {result.failed.id!r} at {result.failed.lower}"
    )
    print(result.error)
    return 1
