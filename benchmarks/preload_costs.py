"""Measures what the preloaded library costs where it gains nothing: small blocks, and start-up."""

import sys
import time
from dataclasses import replace
from functools import partial

from contenders import Contender, Job
from peers import WITH_BYTECODE, Peer
from report import Targets, alternate, median_figures, medians, table

CALLS = 1_000_000


def small_blocks(library: str, rounds: int, targets: Targets) -> None:
    plain = Peer("plain malloc", "libc.so", ("-DUSE_UNALIGNED_MALLOC",))
    if not plain.build():
        targets.unmeasured("a small malloc and free", "a C compiler")
        return
    preloaded = replace(plain, library=library, environment={"LD_PRELOAD": library})
    peers = {"glibc": plain, "LD_PRELOAD": preloaded}

    def nanoseconds(peer: Peer, *arguments: object) -> float:
        figures = peer.run(*arguments)
        if "beside-large" in arguments and figures["large_in_pool"] != (peer is preloaded):
            raise RuntimeError(f"{peer.library} was asked for, but did not serve a large block")
        return figures["ns"]

    # Once the pool holds a block, free has more to do to tell that a small block is not the pool's.
    workloads = {
        "64 B": ("repeat", 64, CALLS),
        "64 B, beside a large block": ("beside-large", "repeat", 64, CALLS),
        "64 B to 1 KiB, beside a large block": ("beside-large", "churn-here", 100, 1024, CALLS),
        "the same on a second thread": ("beside-large", "churn", 1, 100, 1024, CALLS),
    }
    rows = []
    for work, arguments in workloads.items():
        runs = {name: partial(nanoseconds, peer, *arguments) for name, peer in peers.items()}
        without, with_library = medians(runs, 11 * rounds).values()
        rows.append([work, f"{without:.1f}", f"{with_library:.1f}"])
        targets.at_most(f"malloc and free, {work}: ns more", with_library - without, 3)
    table("A small malloc and free, from C: ns", ("work", *peers), rows)


def start_up(plain: Contender, under_vmmem: Contender, rounds: int, targets: Targets) -> None:
    children = {
        "/bin/true": (["/bin/true"], 2),
        "python -c pass": ([sys.executable, "-c", "pass"], 50),
        "python -c 'import numpy'": ([sys.executable, "-c", "import numpy"], 50),
    }
    parents = plain, under_vmmem
    rows = []
    for name, (command, allowed_ms) in children.items():
        job = Job("child_timer.py", {"command": command}, environment=WITH_BYTECODE)
        runs = {each.name: partial(each.run, job) for each in parents}
        without, under = (f["ms"] for f in median_figures(alternate(runs, 3 * rounds)).values())
        rows.append([f"{name}, as a child", f"{without:.2f}", f"{under:.2f}"])
        targets.at_most(f"starting {name} as a child: ms more", under - without, allowed_ms)

    def whole_command_ms(contender: Contender) -> float:
        start = time.perf_counter()
        with contender.launch(["-c", "pass"], WITH_BYTECODE) as process:
            if process.wait():
                raise RuntimeError(f"an empty program failed under {contender.name}")
            return (time.perf_counter() - start) * 1e3

    ms = medians({each.name: partial(whole_command_ms, each) for each in parents}, 7 * rounds)
    rows.append(["-c pass, as the command itself", *(f"{value:.2f}" for value in ms.values())])
    table("Start-up: ms from start to exit", ("program", *ms), rows)
