import functools
import subprocess

import pytest
from support import compile_c, run

import vmmem

PEERS = {"tcmalloc": "libtcmalloc_minimal.so.4", "jemalloc": "libjemalloc.so.2"}


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A function that builds a program which is not linked to vmmem."""

    @functools.cache
    def build(source, *flags):
        output = tmp_path_factory.mktemp("preloaded") / "program"
        return compile_c(source, output, "-O0", "-fno-builtin", "-fPIC", *flags, link=False)

    return build


@pytest.fixture(
    scope="session",
    params=["glibc", *(pytest.param(name, marks=pytest.mark.peers) for name in PEERS)],
)
def next_malloc(request):
    """The library to preload after ours, or "" for none."""
    library = PEERS.get(request.param, "")
    # The loader only warns of a library that it cannot find.
    if subprocess.run(["/bin/true"], env={"LD_PRELOAD": library}, capture_output=True).stderr:
        pytest.fail(f"install {library}; see docs/development.rst", pytrace=False)
    return library


@pytest.fixture(scope="session")
def preloaded():
    """A function that runs a command under the library, and returns what it prints."""

    def preloaded(*command, next_malloc="", ours=True, **variables):
        libraries = f"{vmmem.preload_path() if ours else ''} {next_malloc}"
        quiet = {"TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(2**63 - 1)}
        result = run(*command, env={"LD_PRELOAD": libraries} | quiet | variables)
        assert result.stderr == ""
        return result.stdout

    return preloaded
