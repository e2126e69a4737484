"""Measures what an executor uses: growth in place, views, weights and shared storages."""

import argparse
import importlib

from builds import release_build
from report import Targets

PARTS = ("growth", "views", "weights", "sharing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parts = parser.parse_args().only or PARTS
    release_build()
    targets = Targets()
    for part in parts:
        importlib.import_module(f"executor_{part}").run(targets)
    targets.show()


if __name__ == "__main__":
    main()
