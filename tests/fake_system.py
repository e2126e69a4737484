"""Writes the files that native/fake_system.c shows to the library."""

import os
from pathlib import Path

MIB = 2**20
SIZE = 1000 * MIB
MARGIN = SIZE // 20
BOUNDS = "v1", "v2", "v2 ancestor", "machine"


def write_file(path, text):
    """The decay thread may read it at any moment, so it must never be half written."""
    target = Path(os.environ["FAKE_SYSTEM"], path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.with_suffix(".new").write_text(f"{text}\n")
    target.with_suffix(".new").replace(target)


def leave_free(nbytes, cache=0):
    """The bound that BOUND names has SIZE bytes. So many are free, and `cache` more hold files."""
    bound, used = os.environ["BOUND"], SIZE - nbytes
    total, available = (SIZE, nbytes + cache) if bound == "machine" else (2**40, 2**39)
    write_file("proc/meminfo", f"MemTotal:  {total >> 10} kB\nMemAvailable:  {available >> 10} kB")
    half = cache // 2
    if bound == "v1":
        write_file("proc/self/cgroup", "4:memory:/job\n0::/")
        write_file("sys/fs/cgroup/memory/memory.limit_in_bytes", 2**63 - 4096)
        write_file("sys/fs/cgroup/memory/job/memory.limit_in_bytes", SIZE)
        stat = f"inactive_file 1\ntotal_inactive_file {half}\ntotal_active_file {half}"
        write_file("sys/fs/cgroup/memory/job/memory.stat", stat)
        write_file("sys/fs/cgroup/memory/job/memory.usage_in_bytes", used)
    elif bound != "machine":
        write_file("proc/self/cgroup", "0::/job/worker" if bound == "v2 ancestor" else "0::/job")
        write_file("sys/fs/cgroup/job/worker/memory.max", "max")
        write_file("sys/fs/cgroup/job/memory.max", SIZE)
        stat = f"file {SIZE}\ninactive_file {half}\nactive_file {half}"
        write_file("sys/fs/cgroup/job/memory.stat", stat)
        write_file("sys/fs/cgroup/job/memory.current", used)
