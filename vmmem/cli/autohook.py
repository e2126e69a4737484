"""Hooks each host library that uses CPU memory, as soon as the program has imported it."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vmmem.allocators import Allocator

# The options with which each library's `install` covers a program that knows nothing of vmmem.
_HOSTS: dict[str, dict[str, bool]] = {
    "numpy": {"new_threads": True},
    "torch": {},
    "onnxruntime": {"all_sessions": True},
    "tvm": {},
}
_PREFIX = "vmmem.integrations."
_NOT_IMPORTED = "not imported"


class AutoHook:
    """A finder for ``sys.meta_path`` that watches for the import of a host library.

    It lets the other finders locate the module, and adds the hook to the end of its loading.
    """

    def __init__(self, allocator: Allocator, say: Callable[[str], None]) -> None:
        self._allocator, self._say = allocator, say
        self.outcomes = dict.fromkeys(_HOSTS, _NOT_IMPORTED)

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for host in _HOSTS:
            if host in sys.modules:
                self._hook(host)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        host = name.removeprefix(_PREFIX)
        if self.outcomes.get(host) != _NOT_IMPORTED:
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
            # If vmmem.integrations.<host> is what imports the library, it has no `install` yet.
            # We then hook when that module has loaded.
            if module.__name__ == name and (name != host or _PREFIX + host not in sys.modules):
                self._hook(host)

        loader.exec_module = load_and_hook

    def _hook(self, host: str) -> None:
        if self.outcomes[host] != _NOT_IMPORTED:
            return
        self.outcomes[host] = "hooked"
        try:
            importlib.import_module(_PREFIX + host).install(self._allocator, **_HOSTS[host])
        except Exception as error:
            self.outcomes[host] = "not hooked"
            self._say(f"{host} runs on its own allocator: {error}")
