"""Subpackages load their contents on first use, so that importing vmmem stays quick.

The top package loads everything at once. In Python 3.11, giving a module a ``__getattr__`` slows
the lookup of all its names, which would make a call of ``vmmem.empty`` about 14% slower.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence


def defer(package: str, sources: Mapping[str, Sequence[str]]) -> None:
    """Make ``package`` import each of some names when it is first used.

    ``sources`` maps a relative module path to the names that the module defines. The names under
    ``"."`` are the package's own submodules.
    """
    scope = vars(sys.modules[package])
    module_of = {name: module for module, names in sources.items() for name in names}

    def find(name: str) -> object:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if module_of[name] == ".":
            return importlib.import_module(f".{name}", package)
        return scope.setdefault(
            name, getattr(importlib.import_module(module_of[name], package), name)
        )

    scope.update(__getattr__=find, __dir__=lambda: {*scope, *scope["__all__"]})
