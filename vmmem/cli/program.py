"""Decides what ``vmmem run`` is to run: a program for this Python, or any other command."""

import errno
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from vmmem.errors import InvalidValueError

_PYTHON_SUFFIXES = ".py", ".pyw", ".pyc", ".pyz"


class Program(NamedTuple):
    """The arguments of ``execv``."""

    executable: str
    words: list[str]


def for_python(words: list[str]) -> Program:
    """Options such as -O and -u in ``python -O -m vmmem run`` are meant for the program.

    Those that keep Python from its usual paths are not: installers put them on the first line of
    the ``vmmem`` script, for that script's own sake.
    """
    given = vars(subprocess)["_args_from_interpreter_flags"]()
    options = [option for option in given if option not in ("-E", "-I", "-P", "-S")]
    if getattr(sys.__stdout__, "write_through", False):
        options.append("-u")
    return Program(sys.executable, [sys.executable, *options, *words])


def _is_for_python(path: str) -> bool:
    if os.path.isdir(path):
        return any(os.path.exists(f"{path}/__main__{suffix}") for suffix in (".py", ".pyc"))
    # Reading a pipe, such as the shell's <(...), would take its first line from the program.
    if path.endswith(_PYTHON_SUFFIXES) or not os.path.isfile(path):
        return os.path.exists(path)
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        first = file.readline(256)
    if first.startswith(b"#!"):
        return b"python" in first or not os.access(path, os.X_OK)
    return not first.startswith(b"\x7fELF")


def find(words: list[str]) -> Program:
    """A file in the current folder that Python can run comes before a command of that name."""
    name = words[0]
    if name == "-":
        return for_python(words)
    if _is_for_python(name):
        return for_python(["--", *words] if name.startswith("-") else words)
    if executable := shutil.which(name) or shutil.which(os.path.join(os.curdir, name)):
        return Program(executable, words)
    if os.path.isdir(name):
        raise InvalidValueError(f"{name} is a folder with no __main__.py")
    if os.path.exists(name):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), name)
    raise OSError(errno.ENOENT, "No such file, and no such command on PATH", name)
