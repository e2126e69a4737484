"""Every failure of the system, and damage to the allocator's own state."""

import pytest
from support import compile_c, library_sources, run

pytestmark = pytest.mark.sim

FAILING = "mmap", "mremap", "mprotect", "madvise", "mincore", "pthread_create", "malloc"
WRAPPED = *FAILING, "calloc", "aligned_alloc", "posix_memalign", "tsearch", "free", "munmap"
# The fewest calls that each case must reach.
CASES = {**dict.fromkeys((*FAILING, "malloc-with-cuda"), 5), "pthread_create": 2}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    wraps = [f"-Wl,--wrap={name}" for name in WRAPPED]
    program = tmp_path_factory.mktemp("faults") / "faults"
    return compile_c("faults.c", program, "-fno-builtin", *wraps, *library_sources(), link=False)


@pytest.mark.parametrize("call", CASES)
def test_the_nth_call_fails_once_and_for_good(faults, call):
    assert int(run(faults, call, env={"VMMEM_HUGE_PAGES": "0"}).stdout) >= CASES[call]


def test_running_out_of_mappings(faults):
    if int(run(faults, "mappings", env={"VMMEM_HUGE_PAGES": "0"}).stdout) == 0:
        pytest.skip("vm.max_map_count is too high to reach")


def test_check_notices_damage(tmp_path):
    program = compile_c("damage.c", tmp_path / "damage", *library_sources(), link=False)
    assert int(run(program).stdout) >= 32
