"""Run a program, and every process that it starts, on the pool."""

import argparse
import os
import re
import resource
import signal
from collections.abc import Iterator
from typing import NoReturn

from vmmem.cli import arguments, console, environment, outputs, program
from vmmem.errors import InvalidValueError
from vmmem.lifetimes.journal_names import is_own_file, write_note
from vmmem.manager import MemoryManager
from vmmem.tracing.recording import DEFAULT_MAX_BYTES, LEAST_MAX_BYTES

_PAGE = 2 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGUMENT ...]"
    parser.add_argument(
        "--limit",
        type=arguments.limit,
        metavar="SIZE",
        help="the most that each process's tensors may take, or auto to stop short of filling "
        "the container",
    )
    parser.add_argument(
        "--cache-limit",
        type=arguments.size_or_none,
        metavar="SIZE",
        help="the most idle memory that each process keeps (default: none)",
    )
    parser.add_argument(
        "--decay",
        type=arguments.seconds_or_none,
        metavar="SECONDS",
        help="how long memory stays idle before it goes back, or none to keep it (default: 5)",
    )
    parser.add_argument(
        "--hosts-only",
        action="store_true",
        help="leave malloc alone, and hook only NumPy, PyTorch, ONNX Runtime and TVM",
    )
    parser.add_argument(
        "--cuda",
        action="store_true",
        help="hook PyTorch's and CuPy's device memory too; a --limit then holds for each device",
    )
    parser.add_argument(
        "--stats", metavar="FILE", help="append a line of JSON for each process, every 2 seconds"
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="save every allocation and free, even if killed"
    )
    parser.add_argument(
        "--stacks", action="store_true", help="give each block of the trace its Python stack"
    )
    parser.add_argument(
        "--trace-memory",
        type=arguments.size,
        default=DEFAULT_MAX_BYTES,
        metavar="SIZE",
        help="room on disk for the latest buffers, at 64 bytes each (default: 256MiB)",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("-c", dest="code", nargs=argparse.REMAINDER, help="run Python code")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a script or a command, and its arguments"
    )


def _choose_program(args: argparse.Namespace) -> tuple[program.Program, list[str]]:
    """The program, and those of its words that may name files."""
    for option, given in ("-m", args.module), ("-c", args.code):
        if given is not None and (words := [*given, *args.script]):
            return program.for_python([option, *words]), words[1:]
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise InvalidValueError("name a script or a command, a module after -m, or code after -c")
    return program.find(words), words


def _possible_inputs(words: list[str]) -> Iterator[str | int]:
    """Standard input, and each path in words such as a.csv, -ia.csv or --in=a.csv,b.csv."""
    yield 0
    for word in words:
        yield word
        yield word.partition("=")[2]
        yield from re.split("[=,:@]", word)
        if word.startswith("-"):
            yield word[2:]


def _check_options(args: argparse.Namespace, words: list[str]) -> None:
    if isinstance(args.limit, int) and args.limit < _PAGE:
        raise InvalidValueError(f"--limit is {args.limit} bytes, below the pool's page of 2MiB")
    if args.stacks and args.trace is None:
        raise InvalidValueError("--stacks needs --trace FILE")
    if args.trace is not None and args.trace_memory < LEAST_MAX_BYTES:
        raise InvalidValueError(f"--trace-memory must be at least {LEAST_MAX_BYTES} bytes")
    for path, kind in (args.trace, outputs.TRACE), (args.stats, outputs.STATS):
        if path is not None:
            outputs.check(path, kind, _possible_inputs(words))
    if args.trace and args.stats and os.path.realpath(args.trace) == os.path.realpath(args.stats):
        raise InvalidValueError("--trace and --stats need a file each")


def _leave_malloc_alone_if_addresses_are_limited(args: argparse.Namespace) -> None:
    """The preloaded library would step aside, and Arrow would lose its allocator for nothing."""
    if not args.hosts_only and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        console.print_to_stderr("vmmem: ulimit -v is set, so this runs as with --hosts-only")
        args.hosts_only = True


def execute(args: argparse.Namespace) -> NoReturn:
    """The program takes this process's place, and so has its id, its signals and its status."""
    chosen, words = _choose_program(args)
    _check_options(args, words)
    _leave_malloc_alone_if_addresses_are_limited(args)
    for name, text in ("VMMEM_CACHE_LIMIT", args.cache_limit), ("VMMEM_DECAY", args.decay):
        if text is not None:
            os.environ[name] = text
    MemoryManager().get_or_create_allocator("cpu")  # which refuses a bad value in either
    variables = environment.for_program(args)
    if args.trace is not None and is_own_file(args.trace):
        write_note(args.trace)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores, for its children too
        signal.signal(number, signal.SIG_DFL)
    os.execve(chosen.executable, chosen.words, variables)
