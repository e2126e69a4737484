"""Starts fresh Python processes that do the same work, with vmmem's hook or without it."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from measured_process import ASLEEP

K = TypeVar("K")
Figures = dict[str, float]

GLIBC = "libc.so.6"
SLACK_MIB = 16
"""What every target for RSS allows on top of its share, for an allocator's fixed costs."""


def allowed_rss(default_mib: float) -> float:
    """The most that vmmem may hold, in MiB, and still count as no worse than the default."""
    return 1.1 * default_mib + SLACK_MIB


@dataclass(frozen=True)
class Job:
    script: str
    """A file beside this one, which follows the protocol of measured_process.py."""
    description: Mapping[str, Any]
    numpy_huge_pages: bool = True
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Contender:
    name: str
    python: str = sys.executable
    hooked: bool = True
    malloc: str = GLIBC

    def has(self, module: str) -> bool:
        code = f"import importlib.util as util; raise SystemExit(not util.find_spec({module!r}))"
        return subprocess.run([self.python, "-P", "-c", code]).returncode == 0

    def start(self, job: Job) -> subprocess.Popen[str]:
        command = [self.python, str(Path(__file__).with_name(job.script))]
        command += ["vmmem" if self.hooked else "host", self.malloc, json.dumps(job.description)]
        environment = os.environ | {
            "NUMPY_MADVISE_HUGEPAGE": str(int(job.numpy_huge_pages)),
            # The libraries' own threads would add memory that depends on the number of cores.
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
            **({} if self.malloc == GLIBC else {"LD_PRELOAD": self.malloc}),
            **job.environment,
        }
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    def run(self, job: Job) -> Figures:
        with self.start(job) as process:
            return _figures_of(process)


DEFAULT = Contender("default", hooked=False)


def _figures_of(process: subprocess.Popen[str]) -> Figures:
    assert process.stdout
    lines = process.stdout.readlines()
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return dict(json.loads(lines[-1]))


def run_side_by_side(runs: Mapping[K, tuple[Contender, Job]]) -> dict[K, Figures]:
    """For jobs that mostly sleep. Each one starts when the one before it has gone to sleep."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for key, (contender, job) in runs.items():
            process = processes[key] = stack.enter_context(contender.start(job))
            assert process.stdout
            if process.stdout.readline().strip() != ASLEEP:
                raise RuntimeError(f"{job.description} ended before it slept")
        return {key: _figures_of(process) for key, process in processes.items()}
