import multiprocessing
import operator
import warnings

import numpy as np
import pytest
from support import MIB, compile_c, filled, holds, run

import vmmem


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    return compile_c("stress.c", tmp_path_factory.mktemp("stress") / "stress")


@pytest.mark.parametrize("scenario", ["exchange", "orphans", "short-lived", "forks", "decay"])
def test_native_stress(stress, scenario):
    assert run(stress, scenario).stderr == ""


def test_native_stress_in_debug_mode(stress):
    assert run(stress, "orphans", env={"VMMEM_DEBUG": "1"}).stderr == ""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(pool, method):
    kept = filled(pool, 8 * MIB, 3)
    arrays = [vmmem.array(np.full(size, size)) for size in (1, 1000, MIB)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        with multiprocessing.get_context(method).Pool(2) as processes:
            copies = processes.map(operator.methodcaller("copyto", "cpu"), arrays)
            assert holds(filled(pool, 20 * MIB, 4), 4)
    assert all(holds(copy, copy.size) for copy in copies)
    assert holds(kept, 3)
