"""Builds a C program against each allocator, and runs it."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from builds import Build

BUILD = Path(__file__).parent.parent / "build"

WITH_BYTECODE = {
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(BUILD / "bench/bytecode"),
}
"""For timing imports. An installed package has its bytecode; the first run writes it here."""

TUNED_GLIBC = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=100000000000:glibc.malloc.hugetlb=1"
)
TUNED_JEMALLOC = "oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1,thp:always"


@dataclass(frozen=True)
class Peer:
    name: str
    library: str
    """Part of the path of the library. Each run checks that this library served its calls."""
    flags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    source: str = "workloads.c"

    @property
    def program(self) -> Path:
        return BUILD / "bench" / f"{Path(self.source).stem}-{self.name.replace(' ', '-')}"

    def build(self) -> bool:
        self.program.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name(self.source)
        command = [os.environ.get("CC", "cc"), "-O2", "-fno-builtin", "-pthread", str(source)]
        command += ["-Wl,--no-as-needed", *self.flags, "-lm", "-ldl", "-o", str(self.program)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(f"{self.name} is left out: {result.stderr.splitlines()[0]}")
        return result.returncode == 0

    def run(self, *arguments: object, data: bytes = b"") -> dict[str, float]:
        output = subprocess.check_output(
            [self.program, *map(str, arguments)], input=data, env=os.environ | self.environment
        )
        result = json.loads(output)
        library = result.pop("library")
        if self.library not in library:
            raise RuntimeError(f"{self.name} was asked for, but {library} served the calls")
        return dict(result)


def _link(path: str) -> tuple[str, ...]:
    return path, f"-Wl,-rpath,{Path(path).parent}"


def _vmmem(name: str, build: Build) -> Peer:
    flags = ("-DUSE_VMMEM", f"-I{build.include_dir}", *_link(build.library))
    return Peer(name, build.library, flags)


def available(builds: dict[str, Build]) -> dict[str, Peer]:
    mimalloc = os.environ.get("MIMALLOC", str(BUILD / "mimalloc/lib/libmimalloc.so.3"))
    tcmalloc = "-l:libtcmalloc_minimal.so.4"
    peers = [
        *(_vmmem(name, build) for name, build in builds.items()),
        Peer("tcmalloc", "libtcmalloc", (tcmalloc,)),
        Peer("tcmalloc unaligned", "libtcmalloc", ("-DUSE_UNALIGNED_MALLOC", tcmalloc)),
        Peer("mimalloc 3", "libmimalloc.so.3", ("-DUSE_MIMALLOC", *_link(mimalloc))),
        Peer("glibc", "libc.so", (), {"GLIBC_TUNABLES": ""}),
        Peer("tuned glibc", "libc.so", (), {"GLIBC_TUNABLES": TUNED_GLIBC}),
        Peer(
            "tuned jemalloc",
            "libjemalloc",
            ("-l:libjemalloc.so.2",),
            {"MALLOC_CONF": TUNED_JEMALLOC},
        ),
    ]
    return {peer.name: peer for peer in peers if peer.build()}
