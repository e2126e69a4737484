"""Starts fresh Python processes that do the same work, each with another allocator."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from allocator_checks import GLIBC
from measured_process import ASLEEP
from report import Figures

K = TypeVar("K")

_SUMMARY_OF_VMMEM_RUN = re.compile(r"vmmem: pid \d+ .*peak RSS")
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
    launcher: tuple[str, ...] = ()
    """A command that takes Python's place, such as `vmmem run`. It preloads `malloc` itself."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def has(self, module: str) -> bool:
        code = f"import importlib.util as util; raise SystemExit(not util.find_spec({module!r}))"
        return subprocess.run([self.python, "-P", "-c", code]).returncode == 0

    @contextlib.contextmanager
    def launch(
        self, arguments: Sequence[str], environment: Mapping[str, str], **options: Any
    ) -> Iterator[subprocess.Popen[str]]:
        """Start Python with these arguments, and wait for it at the end. `options` are Popen's."""
        command = [*(self.launcher or [self.python]), *arguments]
        variables = os.environ | {
            # The libraries' own threads would add memory that depends on the number of cores.
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
            **({} if self.malloc == GLIBC or self.launcher else {"LD_PRELOAD": self.malloc}),
            **self.environment,
            **environment,
        }
        with (
            _stderr_without_summaries() as stderr,
            subprocess.Popen(
                command, stderr=stderr, text=True, env=variables, **options
            ) as process,
        ):
            yield process

    def start(self, job: Job) -> contextlib.AbstractContextManager[subprocess.Popen[str]]:
        arguments = [str(Path(__file__).with_name(job.script))]
        arguments += ["vmmem" if self.hooked else "host", self.malloc, json.dumps(job.description)]
        environment = {"NUMPY_MADVISE_HUGEPAGE": str(int(job.numpy_huge_pages)), **job.environment}
        return self.launch(arguments, environment, stdout=subprocess.PIPE)

    def run(self, job: Job) -> Figures:
        with self.start(job) as process:
            return _figures_of(process)


DEFAULT = Contender("default", hooked=False)


@contextlib.contextmanager
def _stderr_without_summaries() -> Iterator[int]:
    """Passes on all but the line that `vmmem run` prints for each process: those would be many."""
    with tempfile.TemporaryFile("a+", errors="replace") as file:
        try:
            yield file.fileno()
        finally:
            file.seek(0)
            sys.stderr.writelines(line for line in file if not _SUMMARY_OF_VMMEM_RUN.match(line))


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
