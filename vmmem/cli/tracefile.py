"""Saves the journal of one process of ``vmmem run --trace`` as its trace.

This runs in an interpreter of its own, which that process starts as it ends. native/run/trace.c
gives the reason, and is the other end of the standard streams.
"""

import functools
import os
import signal

from vmmem.cli import console, outputs
from vmmem.errors import Error
from vmmem.lifetimes.journal import read_header
from vmmem.lifetimes.journal_names import remove_journal
from vmmem.lifetimes.journal_tables import save_journal
from vmmem.lifetimes.table import Lifetimes
from vmmem.tracing.recording import describe_loss

_STDIN = 0


def _save_journal(path: str, destination: str) -> int:
    read = functools.partial(os.pread, _STDIN)
    buffers, coverage = save_journal(read, path, destination)
    if coverage.missed:
        console.print_to_stderr(describe_loss(read_header(read, path), "--trace-memory"))
    remove_journal(path, _STDIN)
    return buffers


def save(to_stdout: bool, path: str, state: str) -> None:
    """``state`` is "journal" if standard input is one, and "empty" if nothing was recorded."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    destination, buffers = "/dev/stdout" if to_stdout else path, 0
    try:
        if not to_stdout:
            outputs.check(path, outputs.TRACE)  # the program may have written a file there
        if state == "journal":
            buffers = _save_journal(path, destination)
        else:
            Lifetimes().save(destination)
    except (Error, OSError, MemoryError) as error:
        console.print_to_stderr(f"error: the trace was not saved: {console.explain(error)}\nlost")
    except KeyboardInterrupt:
        console.print_to_stderr("error: the trace was not saved: it was interrupted\nlost")
    else:
        console.print_to_stderr(f"{buffers:,} buffers recorded in {path}\nsaved")
