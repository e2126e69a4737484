"""Reads from /proc what a process holds: this process, unless another's ID is given."""

import contextlib
import os
from pathlib import Path


def proc_mib(file: str, field: str, pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"{field}:")[1].split()[0]) / 1024


def reset_peak_rss(pid: int | str = "self") -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def page_faults(pid: int) -> int:
    """Minor and major faults, of all the process's threads, since it was forked."""
    # The program's name, in brackets, may hold spaces. The third field is the first after it.
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[10 - 3]) + int(fields[12 - 3])


def members_of_group(leader: int) -> list[int]:
    members = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == leader:
                members.append(pid)
    return members
