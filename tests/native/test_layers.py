"""The library's structure: its folders use each other in one direction, and a layer is one file."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, TESTS, compile_c, layers, library_files, library_flags, run

NATIVE = ROOT / "vmmem/native"
CC = os.environ.get("CC", "cc")
# These are built apart, and use the library only through vmmem.h.
NOT_IN_THE_LIBRARY = {"extension", "hooks", "planner", "preload", "run", "include", "__pycache__"}


def compile_object(source, native, folder):
    """Unoptimised and with assertions, so that no use of a symbol is optimised away."""
    output = folder / f"{source.parent.name}.{source.stem}.o"
    flags = "-D_GNU_SOURCE", "-MMD", *library_flags(native)
    run(CC, "-c", *flags, f"-I{native}/include", source, "-o", output)
    return output


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """From each source's name, such as "pool/slab.c", to its object file."""
    folder = tmp_path_factory.mktemp("objects")
    sources = library_files()
    with ThreadPoolExecutor() as threads:
        built = threads.map(lambda source: compile_object(source, NATIVE, folder), sources)
    names = [str(source.relative_to(NATIVE)) for source in sources]
    return dict(zip(names, built, strict=True))


def symbols(file, kind):
    listing = run("nm", "--extern-only", kind, "--format=posix", file).stdout
    return [line.split()[0] for line in listing.splitlines()]


def forbidden_uses(objects):
    """Symbols and headers that an object takes from a folder that is not below its own."""
    level = {name: index for index, names in enumerate(layers()) for name in names}
    defined_in = {
        symbol: source.split("/")[0]
        for source, file in objects.items()
        for symbol in symbols(file, "--defined-only")
    }
    found = []
    for source, file in objects.items():
        own = source.split("/")[0]
        used = {symbol: defined_in.get(symbol) for symbol in symbols(file, "--undefined-only")}
        # Inline functions and struct layouts leave no symbol, but the compiler lists their headers.
        for path in file.with_suffix(".d").read_text().split():
            if path.endswith(".h"):
                folder, name = os.path.normpath(path).split("/")[-2:]
                used[f"{folder}/{name}"] = folder
        found += [
            f"{source} uses {what}"
            for what, folder in used.items()
            if folder in level and folder != own and level[folder] >= level[own]
        ]
    return sorted(found)


def test_every_folder_has_a_level():
    folders = {path.name for path in NATIVE.iterdir() if path.is_dir()} - NOT_IN_THE_LIBRARY
    assert folders == {name for level in layers() for name in level}


def test_no_folder_uses_one_above_or_beside_it(objects):
    assert forbidden_uses(objects) == []


@pytest.mark.parametrize(
    ("source", "code", "complaint"),
    [
        (
            "core/bad.c",
            "int registry_add(void); int f(void) { return registry_add(); }",
            "registry_add",
        ),
        ("streams/bad.c", "extern int pool_layer; int *p = &pool_layer;", "pool_layer"),
        ("ranges/bad.c", '#include "core/counters.h"', "core/counters.h"),
    ],
)
def test_a_forbidden_use_is_found(objects, tmp_path, source, code, complaint):
    file = tmp_path / source
    file.parent.mkdir()
    file.write_text(code + "\n")
    with_bad = objects | {source: compile_object(file, NATIVE, tmp_path)}
    assert forbidden_uses(with_bad) == [f"{source} uses {complaint}"]


@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_new_layer_is_one_file_and_its_place_in_the_stack(objects, tmp_path, debug):
    stack = tmp_path / "manager/stack.c"
    stack.parent.mkdir()
    shutil.copy(NATIVE / "manager/stack.c", stack)
    stack.write_text(
        stack.read_text()
        .replace(" naive_layer,", " naive_layer, quota_layer,", 1)
        .replace("&recording_layer,", "&quota_layer, &recording_layer,", 1)
    )
    changed = {
        "manager/stack.c": compile_object(stack, NATIVE, tmp_path),
        "quota": compile_object(TESTS / "native/quota_layer.c", NATIVE, tmp_path),
    }
    library = (objects | changed).values()
    program = compile_c("use_quota_layer.c", tmp_path / "program", *library, link=False)
    assert run(program, env={"VMMEM_DEBUG": debug}).stderr == ""
