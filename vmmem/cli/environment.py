"""The environment in which ``vmmem run`` starts a program.

Everything that puts a process on the pool is in here, so children get it however they start. The
variables that begin with VMMEM_RUN_ are private, and native/run/start.c reads them.
"""

import argparse
import contextlib
import glob
import os
import re
import sys
from pathlib import Path

from vmmem.cli import outputs
from vmmem.errors import InvalidValueError
from vmmem.lifetimes.journal_names import is_own_file
from vmmem.lifetimes.writing import named_descriptor
from vmmem.native.binding import preload_path, private_library

_PREFIX = "VMMEM_RUN_"


def _inherited() -> dict[str, str]:
    """Ours, less what an outer ``vmmem run`` or Python's own start has added to it."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith(_PREFIX)}
    with contextlib.suppress(OSError):  # Python sets LC_CTYPE if it finds the C locale
        at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        environment.update(
            ("LC_CTYPE", entry.partition("=")[2])
            for entry in at_start
            if entry.startswith("LC_CTYPE=")
        )
    return environment


def _preload(environment: dict[str, str], libraries: list[str]) -> None:
    folder = os.path.dirname(libraries[0])
    if ":" in folder:
        raise InvalidValueError(f"cannot preload from {folder}, because its name has a colon")
    if " " in folder:  # A space ends a name in LD_PRELOAD, but not in LD_LIBRARY_PATH.
        others = environment.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = f"{folder}:{others}" if others else folder
        libraries = [os.path.basename(library) for library in libraries]
    theirs = re.findall("[^ :]+", environment.get("LD_PRELOAD", ""))
    theirs = [name for name in theirs if not re.search(r"libvmmem_(malloc|run)\.so$", name)]
    # Ours goes before another malloc, so as to be asked first. A sanitizer must be first of all.
    sanitizers = [name for name in theirs if re.search(r"[alt]san[^/]*$", name)]
    environment["LD_PRELOAD"] = ":".join(dict.fromkeys([*sanitizers, *libraries, *theirs]))


def _describe_descriptor(number: int) -> str | None:
    try:
        status = os.fstat(number)
    except OSError:
        return None
    return f"{number}:{status.st_dev}:{status.st_ino}"


def _destination(option: str, path: str) -> dict[str, object]:
    """The program may change its folder, and close or reuse its descriptors."""
    named = named_descriptor(path)
    return {
        option: path if os.path.isabs(path) else os.path.join(os.getcwd(), path),
        f"{option}_FILE": (
            _describe_descriptor(named.number) if named and named.in_this_process else None
        ),
    }


def _suffix(path: str) -> str:
    """The ending before which a child's id goes, such as ``.csv`` or ``.csv.gz``."""
    stem, suffix = os.path.splitext(path)
    return os.path.splitext(stem)[1] + suffix if suffix.lower() == ".gz" else suffix


def _devices_with_traces(path: str) -> str:
    """The ids of the CUDA devices whose traces an earlier run has left beside ``path``."""
    suffix = _suffix(path)
    start, ids = f"{path.removesuffix(suffix)}.cuda", []
    for name in glob.glob(f"{glob.escape(start)}[0-9]*{glob.escape(suffix)}"):
        with contextlib.suppress(InvalidValueError, OSError):
            outputs.check(name, outputs.TRACE)
            if os.path.isfile(name) and not os.path.islink(name):
                ids.append(name.removesuffix(suffix).rpartition(".cuda")[2])
    return f",{','.join(ids)},"


def _trace_settings(path: str, max_bytes: int, stacks: bool) -> dict[str, object]:
    settings = _destination("TRACE", path)
    return settings | {
        "TRACE_MEMORY": max_bytes,
        "TRACE_OWN_FILES": is_own_file(path),
        "TRACE_SUFFIX_BYTES": len(os.fsencode(_suffix(path))),
        "TRACE_EARLIER_DEVICES": _devices_with_traces(path),
        "STACKS": stacks and f"{Path(__file__).absolute().parents[1]}{os.sep}",  # the files to hide
        "PYTHON": sys.executable,
        "TRACE_SAVER": (
            f"import sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!a}; "
            f"from vmmem.cli.tracefile import save; "
            f"save({bool(settings['TRACE_FILE'])}, *sys.argv[1:])"
        ),
    }


def for_program(args: argparse.Namespace) -> dict[str, str]:
    environment = _inherited()
    temporary_folder = os.path.abspath(environment.get("TMPDIR") or "/tmp")
    settings: dict[str, object] = {
        "FIRST_PID": os.getpid(),
        "STARTUP": Path(__file__).absolute().with_name("startup"),
        "STDERR": _describe_descriptor(2),
        "HELD_LINES": os.path.join(temporary_folder, f"vmmem-{os.urandom(12).hex()}"),
        "LIMIT": args.limit,
        "CUDA": args.cuda,
    }
    if args.stats is not None:
        settings |= _destination("STATS", args.stats)
    if args.trace is not None:
        settings |= _trace_settings(args.trace, args.trace_memory, args.stacks)
    environment |= {_PREFIX + name: str(value) for name, value in settings.items() if value}

    libraries = [private_library("run")]
    if not args.hosts_only:
        libraries.insert(0, preload_path())
        environment.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    _preload(environment, libraries)
    return environment
