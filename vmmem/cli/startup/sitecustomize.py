"""Hooks each host library as a program under ``vmmem run`` imports it.

Python imports this at its start, because native/run/start.c has put its folder on PYTHONPATH. The
program must find nothing changed. So until it imports a host library, this file imports only what
Python already has; and it ends by making way for the sitecustomize that it has hidden.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(_FOLDER))

# The options with which each library's `install` covers a program that knows nothing of vmmem.
_HOSTS: dict[str, dict[str, bool]] = {
    "numpy": {"all_threads": True},
    "torch": {},
    "onnxruntime": {"all_sessions": True},
    "tvm": {},
}
_PREFIX = "vmmem.integrations."
# A hook needs vmmem, and its module for that host. Either may be what is importing the host.
_WATCHED = {*_HOSTS, "vmmem", *(_PREFIX + host for host in _HOSTS)}


def _tell_summary(function: str, text: str) -> None:
    """Calls native/run/report.c."""
    import ctypes

    getattr(ctypes.CDLL(None), f"vmmem_run_{function}")(text.encode(errors="backslashreplace"))


def _install_hook(host: str) -> None:
    import importlib.util

    found = importlib.util.find_spec("vmmem")
    if not (
        found and found.origin and os.path.samefile(os.path.dirname(found.origin), _PACKAGE_FOLDER)
    ):
        raise ImportError(f"{sys.executable} does not have this copy of vmmem")
    pool = importlib.import_module("vmmem").MemoryManager().get_or_create_allocator("cpu", "pooled")
    importlib.import_module(_PREFIX + host).install(pool, **_HOSTS[host])


class HostWatcher:
    """A finder for ``sys.meta_path``. It lets the other finders locate a module, and adds a step to
    the end of its loading."""

    def __init__(self) -> None:
        self._outcomes = dict.fromkeys(_HOSTS, "not imported")
        self._waiting: list[str] = []  # imported, and not yet hooked
        self._finding: set[str] = set()
        self._loading: set[str] = set()

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for host in _HOSTS.keys() & sys.modules.keys():  # A .pth file has imported it.
            self._after_loading(host)

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _WATCHED or name in self._finding or name in sys.modules:
            return None
        import importlib.util

        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            self._watch_loading(spec.loader, name)
        return spec

    def _watch_loading(self, loader: "Any", name: str) -> None:
        load = loader.exec_module

        def load_and_hook(module: "ModuleType") -> None:
            if module.__name__ != name:  # One loader may serve a whole archive.
                load(module)
                return
            self._loading.add(name)
            try:
                load(module)
            finally:
                self._loading.discard(name)
            self._after_loading(name)

        loader.exec_module = load_and_hook

    def _after_loading(self, name: str) -> None:
        if self._outcomes.get(name) == "not imported":
            self._outcomes[name] = "not hooked"
            self._waiting.append(name)
        for host in self._waiting.copy():
            if not self._loading & {"vmmem", _PREFIX + host}:
                self._hook(host)

    def _hook(self, host: str) -> None:
        try:
            self._waiting.remove(host)
        except ValueError:  # Another thread, or an import made by an earlier hook, has done this.
            return
        try:
            _install_hook(host)
            self._outcomes[host] = "hooked"
        except Exception as error:
            _tell_summary("say", f"{host} is not hooked, so no limit applies to it: {error}")
        _tell_summary("describe_hosts", ", ".join(map(" ".join, self._outcomes.items())))


def _leave_the_path() -> None:
    sys.path.remove(_FOLDER)
    sys.path_importer_cache.pop(_FOLDER, None)
    if rest := os.environ.pop("PYTHONPATH", "").removeprefix(_FOLDER).removeprefix(":"):
        os.environ["PYTHONPATH"] = rest


_leave_the_path()
HostWatcher().start()
# If there is no other sitecustomize, Python expects the error that this raises.
del sys.modules[__name__]
__import__("sitecustomize")
