"""Makes and drops NumPy arrays from many lines. It prints its own peak RSS, in MiB."""

import random
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

LIVE_ARRAYS = 10_000
DEPTH = 5


def make(route: int, depth: int, size: int) -> Any:
    """Each route takes its own lines on the way down, so there are 3 ** DEPTH stacks."""
    if not depth:
        return np.empty(size, np.uint8)
    if route % 3 == 0:
        return make(route // 3, depth - 1, size)
    if route % 3 == 1:
        return make(route // 3, depth - 1, size + 1)
    return make(route // 3, depth - 1, size + 2)


if __name__ == "__main__":
    choose, live = random.Random(0).randrange, [None] * LIVE_ARRAYS
    for _ in range(int(sys.argv[1]) // 2):
        live[choose(LIVE_ARRAYS)] = make(choose(3**DEPTH), DEPTH, choose(64, 4096))
    print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
