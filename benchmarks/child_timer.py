"""Times a command as a child of this process. It has the protocol of whole_program_runner.py."""

import json
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

from allocator_checks import require_malloc_from


def main() -> None:
    _, malloc, job = sys.argv[1:]
    command = json.loads(job)["command"]
    # The first child is left out, because it may have bytecode to write.
    _, *seconds = timeit.repeat(lambda: subprocess.run(command, check=True), number=1, repeat=12)
    # Starting would be quick for the wrong reason if children did not inherit the library.
    require_malloc_from(malloc)
    if Path(malloc).name not in subprocess.check_output(["cat", "/proc/self/maps"], text=True):
        raise RuntimeError(f"{malloc} was asked for, but a child did not load it")
    print(json.dumps({"ms": statistics.median(seconds) * 1e3}))


if __name__ == "__main__":
    main()
