"""Saves the recording of one process of ``vmmem run --trace``.

This runs in an interpreter of its own, which that process starts as it ends. native/run/trace.c
gives the reason, and is the other end of the standard streams.
"""

import errno
import os
import signal
import struct
import sys

from vmmem.cli import console, outputs
from vmmem.errors import Error
from vmmem.tracing.recording import EVENT_BYTES, Log, pair_up

_HEADER = struct.Struct("4Q")
_CPU_ALIGNMENT, _CUDA_ALIGNMENT = 64, 256


def _read(nbytes: int) -> bytes:
    if len(received := sys.stdin.buffer.read(nbytes)) < nbytes:
        raise OSError(errno.EPIPE, "the process was killed while it sent its log")
    return received


def _receive_log() -> Log:
    count, missed, text_start, text_bytes = _HEADER.unpack(_read(_HEADER.size))
    events, text = _read(count * EVENT_BYTES), _read(text_bytes)

    def text_at(address: int) -> bytes:
        return text[address - text_start : text.index(0, address - text_start)]

    return Log.of(events, missed, text_at)


def _with_tag(path: str, tag: str) -> str:
    """With the tag 12, ``run.csv.gz`` gives ``run.12.csv.gz``."""
    stem, suffix = os.path.splitext(path)
    if suffix.lower() == ".gz":
        stem, inner_suffix = os.path.splitext(stem)
        suffix = inner_suffix + suffix
    return f"{stem}.{tag}{suffix}"


def save(path: str, to_stdout: bool, child_pid: str, cuda_id: str) -> None:
    """``child_pid`` is empty for the first process, and ``cuda_id`` for the CPU's pool. The trace
    that has neither goes to ``path`` itself."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if tag := ".".join(filter(None, [child_pid, cuda_id and f"cuda{cuda_id}"])):
        path = _with_tag(path, tag)
    try:
        log = _receive_log()
        if log.missed:
            console.print_to_stderr(
                f"the trace is full, and missed {log.missed:,} events; raise --trace-memory"
            )
        if not to_stdout:
            outputs.check(path, outputs.TRACE)  # the program may have written a file there
        table = pair_up(log, _CUDA_ALIGNMENT if cuda_id else _CPU_ALIGNMENT)
        table.save("/dev/stdout" if to_stdout else path)
    except (Error, OSError, MemoryError) as error:
        console.print_to_stderr(f"error: the trace was not saved: {console.explain(error)}\nlost")
    except KeyboardInterrupt:
        console.print_to_stderr("error: the trace was not saved: it was interrupted\nlost")
    else:
        console.print_to_stderr(f"{len(table):,} buffers recorded in {path}\nsaved")
