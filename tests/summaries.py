"""Reads the summary that `vmmem run` prints."""

import re
from types import SimpleNamespace

_LINE = re.compile(
    r"vmmem: pid (?P<pid>\d+) \((?P<name>.*)\): peak RSS (?P<rss>[\d.]+) MiB; in the pool, "
    r"peak live (?P<live>[\d.]+) MiB, peak reserved (?P<reserved>[\d.]+) MiB, "
    r"[\d,]+ allocations?, (?P<refused>\d+) refused(?:; (?P<hosts>.*))?"
)
_DEVICE_LINE = re.compile(
    r"vmmem: pid (?P<pid>\d+) \(.*\): on (?P<device>cuda:\d+), peak live (?P<live>[\d.]+) MiB, "
    r"peak reserved (?P<reserved>[\d.]+) MiB, [\d,]+ allocations?, (?P<refused>\d+) refused"
)


def _figures(line, *fields):
    return {field: float(line[field]) for field in fields}


def summaries(stderr):
    """Each process's line, by its id, with the lines of its devices. Sizes are in MiB."""
    found = {}
    for line in _LINE.finditer(stderr):
        assert int(line["pid"]) not in found, "a process reported twice"
        found[int(line["pid"])] = SimpleNamespace(
            **_figures(line, "rss", "live", "reserved", "refused"),
            name=line["name"],
            hosts=line["hosts"] or "",
            devices={},
        )
    for line in _DEVICE_LINE.finditer(stderr):
        devices = found[int(line["pid"])].devices
        assert line["device"] not in devices, "a device was reported twice"
        devices[line["device"]] = SimpleNamespace(**_figures(line, "live", "reserved", "refused"))
    return found
