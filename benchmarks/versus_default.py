"""Measures the programs of ordinary_cases.py beside the default allocator, against the targets."""

import ctypes.util
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from contenders import DEFAULT, SLACK_MIB, Contender, Job, allowed_rss, run_side_by_side
from peers import Peer
from report import Figures, Targets, alternate, median_figures, show

KIB, MIB, GIB = 2**10, 2**20, 2**30
DECAY_SECONDS = 5
IDLE_SECONDS = 8
THREAD_COUNTS = 64, 256
ROUNDS_OF_A_THREAD = 1000


def case(name: str, **arguments: object) -> Job:
    return Job("ordinary_cases.py", {"case": name, **arguments})


def with_decay(job: Job, seconds: float | None) -> Job:
    """A variable, unlike an attribute, is ignored by a baseline that has no decay."""
    return replace(job, environment={"VMMEM_DECAY": "none" if seconds is None else str(seconds)})


def measure(contenders: list[Contender], job: Job, rounds: int = 1) -> dict[str, Figures]:
    """One round is enough for RSS, which hardly varies from run to run."""
    return median_figures(
        alternate({each.name: partial(each.run, job) for each in contenders}, rounds)
    )


def measure_side_by_side(
    contenders: list[Contender], jobs: Mapping[str, Job]
) -> dict[str, dict[str, Figures]]:
    figures = run_side_by_side(
        {(work, each.name): (each, job) for work, job in jobs.items() for each in contenders}
    )
    return {work: {each.name: figures[work, each.name] for each in contenders} for work in jobs}


def size_text(nbytes: int) -> str:
    for unit, name in (MIB, "MiB"), (KIB, "KiB"):
        if nbytes % unit == 0:
            return f"{nbytes // unit} {name}"
    return f"{nbytes:,} B"


def untouched_zeros(contenders: list[Contender], targets: Targets) -> None:
    sizes = [256 * KIB, 300_000, 1_000_000, MIB, MIB + 8, 1536 * KIB, 2 * MIB, 3_000_000]
    sizes += [4 * MIB, 5_000_000, 16 * MIB, 50_000_000, 64 * MIB]
    results = {}
    for nbytes in sizes:
        work = f"zeros of {size_text(nbytes)}"
        job = case("untouched_zeros", nbytes=nbytes, count=256 * MIB // nbytes)
        row = results[work] = measure(contenders, job)
        for key, suffix in ("first", ""), ("again", ", made again"):
            ours, default = row["vmmem"][key], row["default"][key]
            targets.at_most(f"{work}{suffix}: RSS growth, MiB", ours, allowed_rss(default))
    title = "256 MiB of untouched np.zeros: peak RSS growth, MiB; when dropped and made again"
    show(title, "{first:.0f}, {again:.0f}", results)


def sparse_writes(contenders: list[Contender], targets: Targets) -> None:
    first_bytes = case("sparse_arrays", nbytes=256 * KIB, count=8000, stop=100, step=1)
    spaced_bytes = case("sparse_arrays", nbytes=GIB, count=1, stop=GIB, step=2 * MIB)
    results = {
        "100 B in each of 8,000 arrays of 256 KiB": measure(contenders, first_bytes),
        "a byte in each 2 MiB of 1 GiB, NumPy's huge pages off": measure(
            contenders, replace(spaced_bytes, numpy_huge_pages=False)
        ),
    }
    work = "[:, :32] of 48 torch.empty(12, 4096, 64)"
    if DEFAULT.has("torch"):
        with_torch = [each for each in contenders if each.has("torch")]
        results[work] = measure(with_torch, case("sparse_tensors"))
    else:
        targets.unmeasured(work, "PyTorch")
    for work, row in results.items():
        ours, default = row["vmmem"]["peak"], row["default"]["peak"]
        targets.at_most(f"{work}: RSS growth, MiB", ours, allowed_rss(default))
    show("Sparse writes: peak RSS growth, MiB", "{peak:.0f}", results)


def require_tcmalloc_rss(results: Mapping[str, Mapping[str, Figures]], targets: Targets) -> None:
    for work, row in results.items():
        if "tcmalloc" in row:
            bound = row["tcmalloc"]["peak"] + SLACK_MIB
            targets.at_most(f"{work}: RSS growth, MiB", row["vmmem"]["peak"], bound)
        else:
            targets.unmeasured(work, "tcmalloc")


def threads_from_c(available: dict[str, Peer], builds: list[str], targets: Targets) -> None:
    def run(peer: Peer, threads: int) -> Figures:
        figures = peer.run("threads", threads, ROUNDS_OF_A_THREAD)
        return {"peak": figures["rss"] / MIB, "ms": figures["ms"]}

    chosen = [available[name] for name in (*builds, "glibc", "tcmalloc") if name in available]
    results = {
        f"{threads} threads from C": median_figures(
            alternate({peer.name: partial(run, peer, threads) for peer in chosen}, 3)
        )
        for threads in THREAD_COUNTS
    }
    title = "Threads that each cycle four blocks of 64 B to 64 KiB: peak RSS growth, MiB; ms"
    show(title, "{peak:.0f}, {ms:.0f}", results)
    require_tcmalloc_rss(results, targets)


def threads_from_numpy(contenders: list[Contender], targets: Targets) -> None:
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        contenders = [*contenders, Contender("tcmalloc", hooked=False, malloc=tcmalloc)]
    results = {
        f"{threads} threads from NumPy": measure(
            contenders, case("light_threads", threads=threads, rounds=ROUNDS_OF_A_THREAD)
        )
        for threads in THREAD_COUNTS
    }
    title = "Threads that each cycle four arrays: RSS growth at the peak and once they end, MiB; ms"
    show(title, "{peak:.0f}, {end:z.0f}, {ms:.0f}", results)
    require_tcmalloc_rss(results, targets)


def survivors(contenders: list[Contender], targets: Targets) -> None:
    results, sleeping = {}, {}
    for nbytes, count, one_in in (24 * KIB, 20_000, 50), (2000, 100_000, 50), (300_000, 1600, 10):
        work = f"one in {one_in} of {count:,} arrays of {size_text(nbytes)}"
        job = partial(case, "survivors", nbytes=nbytes, count=count, one_in=one_in)
        results[f"{work}, after release()"] = measure(contenders, job(idle_seconds=None))
        sleeping[f"{work}, after decay"] = with_decay(job(idle_seconds=IDLE_SECONDS), DECAY_SECONDS)
    results |= measure_side_by_side(contenders, sleeping)
    for work, row in results.items():
        bound = 1.25 * row["default"]["end"] + SLACK_MIB
        targets.at_most(f"{work}: RSS growth, MiB", row["vmmem"]["end"], bound)
    show("Survivors: RSS growth, MiB, with malloc_trim on both sides", "{end:z.0f}", results)


def spikes(contenders: list[Contender], targets: Targets) -> None:
    """No decay is set here, since the point is that memory goes back without being asked for."""
    jobs = {
        f"a spike of {512 * MIB // nbytes:,} x {size_text(nbytes)}": case(
            "spike", nbytes=nbytes, count=512 * MIB // nbytes, idle_seconds=IDLE_SECONDS
        )
        for nbytes in (512 * MIB, 512 * KIB, 16 * KIB)
    }
    results = measure_side_by_side(contenders, jobs)
    for work, row in results.items():
        targets.at_most(f"{work}: MiB left {IDLE_SECONDS} s later", row["vmmem"]["end"], SLACK_MIB)
    title = f"Spikes: RSS growth at the peak, and after {IDLE_SECONDS} s with no call, MiB"
    show(title, "{peak:.0f}, {end:z.0f}", results)


def steady_work(contenders: list[Contender], targets: Targets) -> None:
    """The last row is a control: it has more faults only if the setting takes effect."""
    job = case("steady_work", pauses=[share * DECAY_SECONDS for share in (0.1, 0.8, 0.4, 0.8, 0.2)])
    on, off = f"decay of {DECAY_SECONDS} s", "decay off"
    jobs = {
        on: with_decay(job, DECAY_SECONDS),
        off: with_decay(job, None),
        "decay of 1 s, which is shorter than the pauses": with_decay(job, 1),
    }
    results = measure_side_by_side(contenders, jobs)
    # The decay thread's first use of its own stack and code is not a cost to the work.
    ours, bound = (results[work]["vmmem"]["thread"] for work in (on, off))
    targets.at_most("steady work with pauses: page faults with decay", ours, bound)
    title = "Steady work with pauses: page faults of the working thread, and of the process"
    show(title, "{thread:.0f}, {process:.0f}", results)


def resize(contenders: list[Contender], targets: Targets) -> None:
    """NumPy's advice to use huge pages can split a mapping, and glibc then has to copy it."""
    job = partial(case, "resize_with_neighbour", old_mib=400, new_mib=440)
    results = {}
    for huge_pages in True, False:
        work = f"resize 400 MiB to 440, NumPy's huge pages {'on' if huge_pages else 'off'}"
        unlimited, limited = (
            replace(job(limit_mib=limit), numpy_huge_pages=huge_pages) for limit in (None, 600)
        )
        row = results[work] = measure(contenders, unlimited, 3)
        targets.at_most(f"{work}: peak, MiB", row["vmmem"]["peak"], 460)
        (ours,) = (each for each in contenders if each.name == "vmmem")
        targets.at_least(f"{work}: succeeds under 600 MiB", ours.run(limited)["succeeded"], 1)
    show("Resizing with a neighbour: peak RSS growth, MiB; ms", "{peak:.0f}, {ms:.1f}", results)


def require_default_time(results: Mapping[str, Mapping[str, Figures]], targets: Targets) -> None:
    for work, row in results.items():
        ratio = row["vmmem"]["ms"] / row["default"]["ms"]
        targets.at_most(f"{work}: time over the default's", ratio, 1.1)


def arrays_in_step(contenders: list[Contender], targets: Targets) -> None:
    results = {
        f"einsum over 24 arrays of {elements:,}": measure(
            contenders, case("arrays_in_step", count=24, elements=elements), 5
        )
        for elements in (4096, 5000, 16_384, 20_000, 32_768, 262_144)
    }
    show("Arrays of float32 walked in step: ms", "{ms:.3f}", results)
    require_default_time(results, targets)


def gather_after_fork(contenders: list[Contender], targets: Targets) -> None:
    job = case("gather_after_fork", nbytes=512 * MIB)
    results = {"gather from 512 MiB after a fork": measure(contenders, job, 5)}
    show("After a fork: ms; MiB in huge pages", "{ms:.0f}, {huge:.0f}", results)
    require_default_time(results, targets)
    # On some machines, small pages slow a gather too little for its time to show their loss.
    for work, row in results.items():
        ours, default = row["vmmem"]["huge"], row["default"]["huge"]
        targets.at_least(f"{work}: MiB in huge pages", ours, 0.9 * default)
