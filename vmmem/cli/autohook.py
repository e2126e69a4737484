"""Hooks each CPU host as soon as a program has imported it."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vmmem.allocators import Allocator

# What makes each host's `install` cover a program that knows nothing of it.
_HOSTS: dict[str, dict[str, bool]] = {
    "numpy": {"new_threads": True},
    "torch": {},
    "onnxruntime": {"all_sessions": True},
    "tvm": {},
}
_PREFIX = "vmmem.integrations."
_UNSEEN = "not imported"


class AutoHook:
    """A finder for ``sys.meta_path`` that loads nothing itself."""

    def __init__(self, allocator: Allocator, say: Callable[[str], None]) -> None:
        self._allocator, self._say = allocator, say
        self.outcomes = dict.fromkeys(_HOSTS, _UNSEEN)

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for host in _HOSTS:
            if host in sys.modules:
                self._hook(host)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        host = name.removeprefix(_PREFIX)
        if self.outcomes.get(host) != _UNSEEN:
            return None
        specs = (
            other.find_spec(name, path, target) for other in sys.meta_path if other is not self
        )
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._hook_after_loading(spec.loader, name, host)
        return spec

    def _hook_after_loading(self, loader: Any, name: str, host: str) -> None:
        load = loader.exec_module

        def load_and_hook(module: ModuleType) -> None:
            load(module)
            # If the program is importing our module for this host, that has to finish first.
            if module.__name__ == name and (name != host or _PREFIX + host not in sys.modules):
                self._hook(host)

        loader.exec_module = load_and_hook

    def _hook(self, host: str) -> None:
        if self.outcomes[host] != _UNSEEN:
            return
        self.outcomes[host] = "hooked"
        try:
            importlib.import_module(_PREFIX + host).install(self._allocator, **_HOSTS[host])
        except Exception as error:
            self.outcomes[host] = "not hooked"
            self._say(f"{host} runs on its own allocator: {error}")
