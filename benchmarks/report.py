"""Takes measurements in turn, and prints tables of them and of the targets."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
Figures = dict[str, float]


def alternate(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Take turns, so that a period of noise on the machine slows every contender equally."""
    samples: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    samples = alternate(contenders, rounds)
    return {name: statistics.median(values) for name, values in samples.items()}


def median_figures(samples: Mapping[str, Sequence[Figures]]) -> dict[str, Figures]:
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in samples.items()
    }


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    print(f"\n{title}")
    for line in lines:
        cells = (cell.rjust(width) for cell, width in zip(line[1:], widths[1:], strict=True))
        print(" ", line[0].ljust(widths[0]), *cells, sep="  ", flush=True)


def show(title: str, cell: str, results: Mapping[str, Mapping[str, Figures]]) -> None:
    """Print a row for each work and a column for each allocator. `cell` formats the figures."""
    names = list(dict.fromkeys(name for row in results.values() for name in row))
    rows = [
        [work, *(cell.format(**row[name]) if name in row else "" for name in names)]
        for work, row in results.items()
    ]
    table(title, ("work", *names), rows)


class Targets:
    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str, str]] = []

    def at_most(self, work: str, figure: float, bound: float) -> None:
        self._add(work, figure, f"<= {bound:.2f}", figure <= bound)

    def at_least(self, work: str, figure: float, bound: float) -> None:
        self._add(work, figure, f">= {bound:.2f}", figure >= bound)

    def unmeasured(self, work: str, missing: str) -> None:
        self.rows.append((work, "", "", f"needs {missing}"))

    def _add(self, work: str, figure: float, bound: str, met: bool) -> None:
        self.rows.append((work, f"{figure:.2f}", bound, "met" if met else "MISSED"))

    def show(self) -> None:
        table("Targets", ("work", "figure", "target", ""), self.rows)
