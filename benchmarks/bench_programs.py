"""Runs generated programs with and without vmmem, and finds those in which it holds more memory.

The status is 1 if any program is over 1.1 times the default's RSS plus 16 MiB.
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterable
from dataclasses import asdict

from builds import release_build
from contenders import DEFAULT, Contender, Job, allowed_rss
from program_generator import Program, generate
from report import Figures, Targets, table

FIXED_SEEDS = range(1, 25)
MOMENTS = {"peak": "at the peak", "end": "after release()"}


def measure(program: Program, contenders: Iterable[Contender]) -> dict[str, Figures]:
    job = Job("program_runner.py", asdict(program), program.numpy_huge_pages)
    return {each.name: each.run(job) for each in contenders}


def is_over(row: dict[str, Figures], moment: str) -> bool:
    return row["vmmem"][moment] > allowed_rss(row["default"][moment])


def over_the_default(row: dict[str, Figures], name: str, moment: str) -> float:
    """Growth under 1 MiB counts as 1 MiB, since a ratio of such figures would be noise."""
    return max(row[name][moment], 1) / max(row["default"][moment], 1)


def compare(contenders: list[Contender], seeds: range, targets: Targets) -> bool:
    """Print each program that is over as soon as it is found. Returns whether any was."""
    results = {}
    for seed in seeds:
        program = generate(seed)
        row = results[seed] = measure(program, contenders)
        if moments := [moment for moment in MOMENTS if is_over(row, moment)]:
            print(f"\n{program}")
            for moment in moments:
                ours, default = row["vmmem"][moment], row["default"][moment]
                text = f"{ours:.0f} MiB, against the default's {default:.0f}"
                print(f"  OVER {MOMENTS[moment]}: {text}", flush=True)

    names = [each.name for each in contenders]
    rows = [
        [str(seed), *(f"{round(row[n]['peak'])}, {round(row[n]['end'])}" for n in names)]
        for seed, row in results.items()
    ]

    def mean(name: str, moment: str) -> float:
        return statistics.geometric_mean(
            over_the_default(row, name, moment) for row in results.values()
        )

    means = (", ".join(f"{mean(name, moment):.2f}" for moment in MOMENTS) for name in names)
    rows.append(["geometric mean, over the default's", *means])
    title = "Generated programs: RSS growth at the peak, and after release() and malloc_trim, MiB"
    table(title, ("seed", *names), rows)

    over = {moment: sum(is_over(row, moment) for row in results.values()) for moment in MOMENTS}
    for moment, count in over.items():
        targets.at_most(f"{len(seeds)} generated programs: over {MOMENTS[moment]}", count, 0)
    return any(over.values())


def seed_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if match and (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return seeds
    raise argparse.ArgumentTypeError(f"{text!r} is not a seed or a rising range, such as 100-200")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--seeds", type=seed_range, default=FIXED_SEEDS, metavar="A-B", help="run A to B inclusive"
    )
    what.add_argument("--show", type=seed_range, metavar="SEED", help="print, and do not run")
    args = parser.parse_args()
    if args.show:
        print(*map(generate, args.show), sep="\n\n")
        return
    targets = Targets()
    any_over = compare([Contender("vmmem", release_build().python), DEFAULT], args.seeds, targets)
    targets.show()
    sys.exit(any_over)


if __name__ == "__main__":
    main()
