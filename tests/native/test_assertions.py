"""Assertions catch a broken contract in the builds that have them."""

import signal
import subprocess

import pytest
from support import compile_c, library_sources


@pytest.fixture(scope="module")
def broken_contracts(tmp_path_factory):
    program = tmp_path_factory.mktemp("contracts") / "program"
    return compile_c("broken_contracts.c", program, "-O0", *library_sources(), link=False)


@pytest.mark.parametrize(
    ("contract", "function"),
    [("lock", "pool_trim"), ("slot", "slab_put"), ("page", "add_run"), ("alignment", "pool_place")],
)
def test_a_broken_contract_stops_the_program(broken_contracts, contract, function):
    result = subprocess.run([broken_contracts, contract], capture_output=True, text=True)
    assert result.returncode == -signal.SIGABRT
    assert f"{function}: assertion failed" in result.stderr
