"""Record what an allocator is asked for, replay it, and see where the memory goes."""

from typing import TYPE_CHECKING

from vmmem.lazy import defer

if TYPE_CHECKING:
    from vmmem.lifetimes import load
    from vmmem.tracing.labels import label
    from vmmem.tracing.recording import Trace, record
    from vmmem.tracing.replaying import Replay, play, replay
    from vmmem.tracing.reporting import report

__all__ = ["Replay", "Trace", "label", "load", "play", "record", "replay", "report"]

defer(
    __name__,
    {
        "..lifetimes": ["load"],
        ".labels": ["label"],
        ".recording": ["Trace", "record"],
        ".replaying": ["Replay", "play", "replay"],
        ".reporting": ["report"],
    },
)
