"""Copies between NumPy arrays whose memory may overlap.

``np.copyto`` is not enough. In one dimension it only chooses a direction in which to walk, and no
direction is right for ``b[::2] = b[:6]`` or for widening int16 to int32 in place. In more
dimensions it copies the whole source as soon as the two address ranges intersect, even if no byte
is shared, as with the left and right halves of a matrix.
"""

import ctypes
from typing import Any

import numpy as np

from vmmem.storage.host_views import address_of

# Deciding exactly whether strided arrays share a byte is NP-hard. After this many candidate
# solutions, NumPy gives up and answers that they may.
_OVERLAP_EFFORT = 10_000

_PIECE_BYTES = 256 * 1024


def _copy_disjoint(target: np.ndarray[Any, Any], src: np.ndarray[Any, Any]) -> None:
    """Halve interleaved arrays until the temporary copy that NumPy makes of each piece is small."""
    if target.nbytes <= _PIECE_BYTES or not np.may_share_memory(target, src):
        np.copyto(target, src, casting="unsafe")
        return
    divisible = [axis for axis, extent in enumerate(target.shape) if extent > 1]
    axis = max(divisible, key=lambda axis: abs(target.strides[axis]))
    middle = target.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        index = (slice(None),) * axis + (half,)
        _copy_disjoint(target[index], src[index])


def overlaps(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    """False only if the two certainly share no byte."""
    return np.may_share_memory(a, b, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]


def copy_values(target: np.ndarray[Any, Any], src: np.ndarray[Any, Any]) -> None:
    """Convert and copy ``src``, which has the target's shape, as if it were all read first."""
    if not overlaps(target, src):
        _copy_disjoint(target, src)
    elif target.dtype == src.dtype and target.flags.c_contiguous and src.flags.c_contiguous:
        ctypes.memmove(address_of(target), address_of(src), target.nbytes)
    else:
        np.copyto(target, src.copy("K"), casting="unsafe")
