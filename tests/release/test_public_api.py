"""Pins the public names. Programs rely on every line of data/public-api.txt, so lines are only ever
added to it. As a script, this prints the present list."""

import argparse
import importlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

from support import TESTS, run, run_python

import vmmem
import vmmem.cli


def describe(name, value):
    if not callable(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return f"{name}{inspect.Signature(plain)}"


HOSTS = ("numpy", "torch", "onnxruntime", "tvm", "cupy")
MODULES = (
    "lifetimes",
    "tracing",
    "planning",
    "integrations",
    *(f"integrations.{h}" for h in HOSTS),
    "integrations.prometheus",
)
BUILT_BY_NEW = (
    "PooledAllocator",
    "NaiveAllocator",
    "Storage",
    "DataType",
    "Device",
    "Lifetime",
    "GraphMemory",
)


def python_names(module, prefix=""):
    for bare in module.__all__:
        name, value = prefix + bare, getattr(module, bare)
        if not isinstance(value, type):
            yield describe(name, value)
            continue
        ours = [base for base in value.__mro__ if base.__module__.startswith("vmmem")]
        if issubclass(value, BaseException):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
        elif bare in BUILT_BY_NEW:
            yield describe(name, value.__new__).replace("_cls, ", "")
        else:
            yield describe(name, value.__init__) if bare in ("Stream", "Lifetimes") else name
        members = {member for base in ours for member in vars(base)}
        for member in sorted(members | {m for base in ours for m in inspect.get_annotations(base)}):
            if not member.startswith("_") or re.match("__(dlpack|cuda|array)", member):
                yield describe(f"{name}.{member}", getattr(value, member, None))


def flags():
    for name, module in vmmem.cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            yield " ".join(["vmmem", name, *(action.option_strings or [action.dest.upper()])])


def c_declarations():
    header = (Path(vmmem.include_dir()) / "vmmem.h").read_text()
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    for function in re.findall(r"^\w[\w *]*?vmmem_\w+\([^;]*\);", code, re.MULTILINE):
        yield " ".join(function.split())
    for name, value in re.findall(r"(VMMEM_\w+)(?: =)? (\d\w*|SIZE_MAX)", code):
        yield f"{name} = {value}"


def present_api():
    """The hosts are stood in for, since only our own names matter here."""
    yield from python_names(vmmem)
    optional = {*HOSTS, "prometheus_client", "prometheus_client.core"} - {"numpy"}
    with mock.patch.dict(sys.modules, {name: mock.Mock() for name in optional}):
        for name in MODULES:
            yield from python_names(importlib.import_module(f"vmmem.{name}"), f"{name}.")
    yield from flags()
    yield from c_declarations()


def test_the_public_api_is_what_was_promised():
    pinned = (TESTS / "data/public-api.txt").read_text()
    present = run(sys.executable, __file__, env={"PYTHONPATH": str(TESTS)}).stdout
    assert present.splitlines() == pinned.splitlines()


def test_subpackages_need_no_import_and_load_on_first_use():
    program = """
        import sys, vmmem
        assert "__getattr__" not in vars(vmmem)  # see vmmem/lazy.py
        assert "plan" in dir(vmmem.planning) and not hasattr(vmmem.tracing, "plan")
        assert not [name for name in sys.modules if name.startswith("vmmem.planning.")]
        print(vmmem.planning.plan([("a", 0, 1, 8)]).size, vmmem.integrations.numpy.__name__)
    """
    assert run_python(program) == "8 vmmem.integrations.numpy\n"


if __name__ == "__main__":
    print(*present_api(), sep="\n")
