"""Python's part in debug mode: finding the line that asked for a block."""

import os
import sys

from vmmem.native.binding import lib

ENABLED: bool = lib.vmmem_debug_enabled()

_PACKAGE = os.path.dirname(__file__) + os.sep


def describe_caller() -> bytes:
    """The file, line and function of the innermost frame outside vmmem."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    origin = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    return origin.encode(errors="replace")
