"""Tells vmmem when a program has imported certain modules. Python has no hook for that.

cli/startup/sitecustomize.py runs this file as every Python under ``vmmem run`` starts. So it
imports nothing until one of those modules is asked for.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    """A finder for ``sys.meta_path``. The other finders locate each module; for one of ``names``,
    this one then has the loader call ``on_loaded`` before the ``import`` statement returns."""

    def __init__(self, names: "Collection[str]", on_loaded: "Callable[[str], object]") -> None:
        self.loading: set[str] = set()  # the names whose code is running now
        self._names = names
        self._on_loaded = on_loaded
        self._searching = False  # Python holds its import lock while it calls a finder

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self._names or self._searching or target:  # a reload has a target
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            self._extend(spec.loader, name)
        return spec

    def _extend(self, loader: "Any", name: str) -> None:
        load = loader.exec_module

        def load_and_tell(module: "ModuleType") -> None:
            if module.__name__ != name:  # the loader of a zip file serves all its modules
                load(module)
                return
            self.loading.add(name)
            try:
                load(module)
            finally:
                self.loading.discard(name)
            self._on_loaded(name)

        loader.exec_module = load_and_tell
