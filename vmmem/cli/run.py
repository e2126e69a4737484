"""Run a Python program with NumPy, PyTorch, ONNX Runtime and TVM on one pool."""

import argparse
import atexit
import builtins
import importlib.machinery
import os
import pkgutil
import re
import runpy
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from vmmem.allocators import Allocator
from vmmem.cli import arguments, console, outputs
from vmmem.cli.autohook import AutoHook
from vmmem.cli.tracefile import TraceFile
from vmmem.errors import InvalidValueError
from vmmem.manager import MemoryManager
from vmmem.sizes import format_size
from vmmem.tracing.recording import DEFAULT_MAX_BYTES

_PAGE = 2 * 2**20

# The function that `python -m` itself calls. runpy's public functions restore the old `__main__`
# after the program's last line, when its threads and exit handlers may still need their own.
_run_module: Callable[..., object] = vars(runpy)["_run_module_as_main"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--limit",
        type=arguments.limit,
        metavar="SIZE",
        help="the most that the pool may reserve, or auto to stop short of filling the container",
    )
    parser.add_argument("--trace", metavar="FILE", help="save every allocation and free as CSV")
    parser.add_argument(
        "--trace-memory",
        type=arguments.size,
        default=DEFAULT_MAX_BYTES,
        metavar="SIZE",
        help="memory for the recording, which takes 64 bytes a buffer (default: 256MiB)",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def _run_source(source: bytes, path: str) -> None:
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), main)


def _program_words(args: argparse.Namespace) -> list[str]:
    """The script or module, and its arguments."""
    words = [*(args.module or ()), *args.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InvalidValueError("name a script, or a module after -m")
    return words


def _possible_inputs(words: list[str]) -> Iterator[str | int]:
    """Standard input, and each path in words such as a.csv, -ia.csv or --in=a.csv,b.csv."""
    yield 0
    for word in words:
        yield word
        yield word.partition("=")[2]
        yield from re.split("[=,:@]", word)
        if word.startswith("-"):
            yield word[2:]


def _prepare(words: list[str], is_module: bool) -> Callable[[], object]:
    """Set the interpreter up as ``python`` would, and return the function that runs the program."""
    path = os.path.abspath(words[0])
    start: Callable[[], object]
    if is_module:
        folder, start = os.getcwd(), partial(_run_module, words[0])
    elif pkgutil.get_importer(path):  # a folder or an archive
        folder, start = path, partial(_run_module, "__main__", False)
    else:
        folder = os.path.dirname(os.path.realpath(path))
        start = partial(_run_source, Path(words[0]).read_bytes(), path)
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
    sys.argv[:] = words
    sys.modules["__main__"] = ModuleType("__main__")
    vars(sys.modules["__main__"])["__builtins__"] = builtins
    return start


def _summarize(pool: Allocator, hosts: AutoHook, say: Callable[[str], None]) -> None:
    stats = pool.stats()
    say(", ".join(f"{host} {outcome}" for host, outcome in hosts.outcomes.items()))
    say(
        f"peak live {format_size(stats.peak_live_bytes)}, "
        f"peak reserved {format_size(stats.peak_reserved_bytes)}, {stats.allocs:,} allocations"
    )


def _at_exit(action: Callable[[], object]) -> None:
    """Run ``action`` after the program's threads and exit handlers, but not in a forked child."""
    parent = os.getpid()
    atexit.register(lambda: os.getpid() == parent and action())


def _report_uncaught(error: BaseException) -> None:
    """Print the traceback without this module's frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _run_program(start: Callable[[], object]) -> int:
    """Return 0, or 1 after an uncaught exception. A failing ``sys.exit`` passes through."""
    try:
        start()
    except SystemExit as stop:
        # The system keeps only the lowest byte of a status.
        if stop.code is not None and not (isinstance(stop.code, int) and stop.code % 256 == 0):
            raise
    except Exception as error:
        _report_uncaught(error)
        return 1
    return 0


def _finish_program() -> None:
    """Wait for the program's threads and run the exit handlers, as Python is about to.

    The trace is saved by the last exit handler, and by then Python has normally fixed the exit
    status. ``os._exit`` could still change it, but would lose what the program's open files have
    buffered. So we take these two steps early, and Python then finds them done.
    """
    try:
        vars(threading)["_shutdown"]()
    except BaseException as error:  # such as Ctrl-C, after which Python also goes on
        _report_uncaught(error)
    atexit._run_exitfuncs()


def execute(args: argparse.Namespace) -> int:
    if isinstance(args.limit, int) and args.limit < _PAGE:
        raise InvalidValueError(f"--limit is {args.limit} bytes, below the pool's page of 2MiB")
    words, is_module = _program_words(args), args.module is not None
    if args.trace is not None:
        outputs.check(args.trace, outputs.TRACE, _possible_inputs(words[is_module:]))
    start = _prepare(words, is_module)
    stderr, parent = console.InheritedFile(2), os.getpid()

    def say(line: str) -> None:
        stderr.print(f"vmmem: {line}")

    pool = MemoryManager().get_or_create_allocator("cpu")
    pool.limit = args.limit
    hosts = AutoHook(pool, say)
    hosts.start()
    trace = TraceFile(args.trace, pool, args.trace_memory) if args.trace else None
    if trace:
        _at_exit(partial(trace.save, say))
    _at_exit(partial(_summarize, pool, hosts, say))
    status = _run_program(start)
    if trace and status == 0 and os.getpid() == parent:
        _finish_program()
        return 0 if trace.saved else console.ERROR_STATUS
    return status
