"""Runs a program of program_generator.py through NumPy, and checks its bytes as it goes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from measured_process import MeasuredProcess, read_command_line
from program_generator import MIB, Draws, Phase, Program


class WrongBytes(Exception):
    pass


class CheckedArray:
    """An array that knows what it should hold.

    While RSS is being measured, checks read only bytes that the program accesses anyway. Reading
    others would map their pages, and the program would no longer be the one that was described.
    """

    def __init__(self, phase: Phase, number: int, nbytes: int) -> None:
        self._phase, self._number, self._first_size = phase, number, nbytes
        self._zeroed, self._written = phase.creation == "zeros", "written" in phase.access
        self.array = (np.zeros if self._zeroed else np.empty)(nbytes, np.uint8)
        if "read" in phase.access:
            for start, stop, _ in self._pieces():
                if self.array[start:stop].max() and self._zeroed:
                    raise WrongBytes(f"new zeros of {nbytes} bytes are not zero from {start}")
        if self._written:
            for start, stop, value in self._pieces():
                self.array[start:stop] = value

    def _pieces(self) -> Iterator[tuple[int, int, int]]:
        """The start, stop and value of each accessed piece.

        A piece has at most 1 MiB and its own value, so that a page in the wrong place is noticed.
        """
        period = self._phase.period or self._first_size
        length = max(1, int(period * self._phase.share))
        end, index = min(self._first_size, len(self.array)), self._number
        for period_start in range(0, end, period):
            stop = min(period_start + length, end)
            for start in range(period_start, stop, MIB):
                index += 1
                yield start, min(start + MIB, stop), 1 + index % 255

    def _require(self, start: int, stop: int, value: int) -> None:
        piece = self.array[start:stop]
        if len(piece) and not piece.min() == piece.max() == value:
            raise WrongBytes(f"bytes {start} to {stop} of {len(self.array)} are not all {value}")

    def resize(self, factor: float) -> None:
        self.array.resize(max(1, int(self._first_size * factor)), refcheck=False)
        self.check_written()

    def check_written(self) -> None:
        if self._written:
            for piece in self._pieces():
                self._require(*piece)
        self._require(self._first_size, len(self.array), 0)  # NumPy clears what a resize adds.

    def check_everything(self) -> None:
        self.check_written()
        if self._zeroed:
            unwritten_from = 0
            for start, stop, _ in self._pieces() if self._written else ():
                self._require(unwritten_from, start, 0)
                unwritten_from = stop
            self._require(unwritten_from, len(self.array), 0)


class PhaseRun:
    def __init__(self, process: MeasuredProcess, phase: Phase) -> None:
        self._process, self._phase = process, phase
        self._sizes = enumerate(phase.sizes())
        self._draws = Draws(phase.seed + 1)
        self._survivors: list[CheckedArray] = []
        self._slots: list[list[CheckedArray | None]] = [
            [None] * phase.arrays_per_turn for _ in range(phase.threads)
        ]

    def _drop(self, thread: int, slot: int) -> None:
        if checked := self._slots[thread][slot]:
            checked.check_written()
        self._slots[thread][slot] = None

    def _drop_all(self, thread: int) -> None:
        for slot in range(self._phase.arrays_per_turn):
            self._drop(thread, slot)

    def _take_turn(self, thread: int, turn: int) -> None:
        phase, count = self._phase, self._phase.arrays_per_turn
        if phase.lifetime == "batch":
            self._drop_all(thread)
        made: dict[int, CheckedArray] = {}
        for index in range(count):
            slot = self._draws.below(count) if turn and phase.lifetime == "random" else index
            made.pop(slot, None)
            self._drop(thread, slot)
            number, nbytes = next(self._sizes)
            made[slot] = self._slots[thread][slot] = CheckedArray(phase, number, nbytes)
            if phase.survivors and number % phase.survivors == 0:
                self._survivors.append(made[slot])
        self._process.require_served(made[slot].array)
        if phase.resize:
            for checked in made.values():
                checked.resize(phase.resize)

    def run(self) -> list[CheckedArray]:
        """Returns the survivors."""
        threads = range(self._phase.threads)
        with ExitStack() as stack:
            # An executor of one thread keeps that thread alive between its turns.
            executors = [stack.enter_context(ThreadPoolExecutor(1)) for _ in threads]
            for turn in range(self._phase.turns):
                for thread in threads:
                    if len(threads) == 1:
                        self._take_turn(thread, turn)
                    else:
                        executors[thread].submit(self._take_turn, thread, turn).result()
        for thread in threads:
            self._drop_all(thread)
        return self._survivors


def run(process: MeasuredProcess, program: Program) -> dict[str, float]:
    survivors = [each for phase in program.phases for each in PhaseRun(process, phase).run()]
    peak = process.peak_growth()
    process.release()
    end = process.growth()
    for survivor in survivors:
        survivor.check_everything()
    return {"peak": peak, "end": end}


def main() -> None:
    hooked, description = read_command_line()
    process = MeasuredProcess(hooked)
    process.report(run(process, Program.from_dict(description)))


if __name__ == "__main__":
    main()
