"""The figures of the manager's CPU pool, as metrics of ``prometheus_client``."""

from __future__ import annotations

import atexit
import functools
import importlib
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vmmem.allocators import Allocator
from vmmem.errors import HookError, InvalidTypeError
from vmmem.integrations import _hooks
from vmmem.manager import MemoryManager

__all__ = ["install"]

prometheus_client = _hooks.import_host("prometheus_client", extra="prometheus")
_core: Any = importlib.import_module("prometheus_client.core")

_GAUGES = {
    "vmmem_live_bytes": "Bytes in the CPU pool's live blocks.",
    "vmmem_idle_bytes": "Bytes that the CPU pool has reserved, less its live bytes.",
    "vmmem_reserved_bytes": "Bytes that the CPU pool has taken from the system.",
    "vmmem_rss_bytes": "The resident memory of the whole process.",
}
_REFUSALS = "vmmem_refusals_total", "Requests to the CPU pool that ran out of memory."
_WRITE_SECONDS = 2.0


class _Figures:
    """What this process reports. A forked child leaves out the refusals of its parent."""

    def __init__(self) -> None:
        self.pool: Allocator = MemoryManager().get_or_create_allocator("cpu", "pooled")
        self._inherited_refusals = 0
        os.register_at_fork(after_in_child=self._forget_refusals)

    def _forget_refusals(self) -> None:
        self._inherited_refusals = self.pool.refusals

    def refusals(self) -> int:
        return self.pool.refusals - self._inherited_refusals

    def gauges(self) -> dict[str, int]:
        stats = self.pool.stats()
        idle = max(stats.reserved_bytes - stats.live_bytes, 0)
        rss = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return dict(zip(_GAUGES, (stats.live_bytes, idle, stats.reserved_bytes, rss), strict=True))


_figures = _Figures()


class _Collector:
    """For one process, which reads its figures when it is scraped."""

    def collect(self) -> Iterator[object]:
        for name, value in _figures.gauges().items():
            yield _core.GaugeMetricFamily(name, _GAUGES[name], value)
        yield _core.CounterMetricFamily(*_REFUSALS, _figures.refusals())

    describe = collect  # A registry calls this to refuse a name that it already has.


class _FileWriter:
    """For multiprocess mode. One worker answers a scrape for all, from the files that they keep, so
    a thread in each worker must keep its file up to date."""

    def __init__(self) -> None:
        self._gauges = {
            name: prometheus_client.Gauge(name, text, registry=None, multiprocess_mode="liveall")
            for name, text in _GAUGES.items()
        }
        self._counter = prometheus_client.Counter(*_REFUSALS, registry=None)
        self._counted = 0
        self._stopping: threading.Event | None = None  # of the running thread
        # A child that was forked in the middle of a write would find the client's own lock taken.
        self._writing = threading.RLock()
        os.register_at_fork(
            before=lambda: self._writing.acquire(),
            after_in_parent=lambda: self._writing.release(),
            after_in_child=self._carry_on_in_child,
        )
        atexit.register(self.stop)

    def start(self) -> None:
        self._write()
        self._stopping = threading.Event()
        threading.Thread(
            target=self._write_until, args=[self._stopping], name="vmmem-prometheus", daemon=True
        ).start()

    def stop(self) -> None:
        """The client cannot take a gauge out of a file, so each is left at 0."""
        with self._writing:
            if self._stopping:
                self._stopping.set()
                self._stopping = None
                self._write()
                for gauge in self._gauges.values():
                    gauge.set(0)

    def _write(self) -> None:
        with self._writing:
            for name, value in _figures.gauges().items():
                self._gauges[name].set(value)
            refusals = _figures.refusals()
            self._counter.inc(refusals - self._counted)
            self._counted = refusals

    def _write_until(self, stopping: threading.Event) -> None:
        while not stopping.wait(_WRITE_SECONDS):
            with self._writing:
                if not stopping.is_set():
                    self._write()

    def _carry_on_in_child(self) -> None:
        self._writing, self._counted = threading.RLock(), 0
        if self._stopping:
            self.start()


_file_writer = functools.cache(_FileWriter)
_installed: dict[object, _hooks.Hook] = {}  # by registry, or under None in multiprocess mode
_lock = threading.Lock()


def _in_multiprocess_mode() -> bool:
    """The client chooses as it is imported, so the environment may say otherwise by now."""
    return prometheus_client.values.ValueClass is not prometheus_client.values.MutexValue


def _start(registry: Any) -> _hooks.Hook:
    collector = _Collector()

    def stop(hook: _hooks.Hook) -> None:
        with _lock:
            if _installed.get(registry) is not hook:  # another thread has just uninstalled it
                return
            if registry is None:
                _file_writer().stop()
            else:
                registry.unregister(collector)
            del _installed[registry]

    try:
        if registry is None:
            _file_writer().start()
        else:
            registry.register(collector)
    except (OSError, ValueError) as error:
        raise HookError(f"prometheus_client cannot take vmmem's metrics: {error}") from error
    return _hooks.Hook(_figures.pool, stop)


def install(registry: Any = None) -> _hooks.Hook:
    """Add vmmem's metrics to a ``CollectorRegistry``, by default the client's global one.

    If the registry has them already, this returns the hook that put them there. In the client's
    multiprocess mode they go to its files instead, whichever registry is given.
    """
    if not isinstance(registry, prometheus_client.CollectorRegistry | None):
        raise InvalidTypeError(f"registry must be a CollectorRegistry or None, got {registry!r}")
    if _in_multiprocess_mode():
        registry = None
    elif registry is None:
        registry = prometheus_client.REGISTRY
    with _lock:
        if registry not in _installed:
            _installed[registry] = _start(registry)
        return _installed[registry]
