"""Reads the summary that `vmmem run` prints."""

import re
from types import SimpleNamespace

_LINE = re.compile(
    r"vmmem: pid (?P<pid>\d+) \((?P<name>.*)\): peak RSS (?P<rss>[\d.]+) MiB; in the pool, "
    r"peak live (?P<live>[\d.]+) MiB, peak reserved (?P<reserved>[\d.]+) MiB, "
    r"[\d,]+ allocations?, (?P<refused>\d+) refused(?:; (?P<hosts>.*))?"
)


def summaries(stderr):
    """Each process's line, by its id. Sizes are in MiB."""
    found = {}
    for line in _LINE.finditer(stderr):
        assert int(line["pid"]) not in found, "a process reported twice"
        found[int(line["pid"])] = SimpleNamespace(
            **{field: float(line[field]) for field in ("rss", "live", "reserved", "refused")},
            name=line["name"],
            hosts=line["hosts"] or "",
        )
    return found
