"""Tells a library's source files from the user's own. The C library applies the same rule."""

import re

_LIBRARY_FOLDER = re.compile(r"/(?:site|dist)-packages/|/lib(?:64)?/python3[^/]*/?")


def is_library_file(file: str) -> bool:
    """Whether ``file`` belongs to an installed package or to Python itself."""
    return file.startswith("<frozen ") or _LIBRARY_FOLDER.search(file) is not None


def name_within_library(file: str) -> str:
    """A library's file without the folder that it is installed in, as in ``torch/nn/init.py``."""
    for folder in "/site-packages/", "/dist-packages/":
        if folder in file:
            return file.rpartition(folder)[2]
    return _LIBRARY_FOLDER.split(file)[-1] or file
