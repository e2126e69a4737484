"""Finds NumPy's switch for huge pages, which native/hooks/numpy_rule.h reads."""

import sys
from types import BuiltinFunctionType

import numpy  # noqa: F401 (it loads the module that has the switch)

_found = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_get_madvise_hugepage", None)

huge_page_switch: BuiltinFunctionType | None = (
    _found if isinstance(_found, BuiltinFunctionType) else None
)
