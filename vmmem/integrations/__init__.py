"""One module for each library that vmmem plugs into. ``import vmmem`` imports none of them."""

from typing import TYPE_CHECKING

from vmmem.lazy import defer

if TYPE_CHECKING:
    from vmmem.integrations._hooks import Hook

__all__ = ["Hook"]

defer(
    __name__,
    {
        "._hooks": ["Hook"],
        ".": ["cuda_core", "cupy", "numpy", "onnxruntime", "prometheus", "torch", "tvm"],
    },
)
