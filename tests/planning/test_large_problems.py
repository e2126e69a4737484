"""Problems that are too large for the exact search.

A capacity ends each call, so nothing here depends on the machine's speed. ``plan`` validates every
result itself.
"""

import numpy as np
import plan_instances as instances
import pytest
from plan_instances import log_uniform, random_buffers, uniform
from plan_peers import best_fit_size

from vmmem.planning import plan

PATIENCE = 120


@pytest.mark.parametrize("count", [300, 110_000])  # The larger has no time for even one pass.
@pytest.mark.parametrize("lengths", [uniform(8), uniform(2000)], ids=["short", "long"])
def test_with_no_time_a_plan_is_no_larger_than_a_best_fit(count, lengths):
    buffers = random_buffers(count, lengths, log_uniform(2**20))
    assert plan(buffers, time_limit=0).size <= best_fit_size(buffers)


def test_buffers_that_are_all_live_at_once_are_stacked():
    steps = np.arange(200_000)
    buffers = instances.table_of(steps, steps + len(steps), 1 + steps % 1000)
    result = plan(buffers, time_limit=0)
    assert (result.size, result.optimal) == (buffers.size.sum(), True)


@pytest.mark.parametrize(
    ("make", "excess"),
    [
        (lambda: random_buffers(10_000, uniform(400), uniform(2**16)), 0.008),
        (lambda: random_buffers(5000, log_uniform(2000), uniform(2**16)), 0.02),
        (lambda: instances.constrained(random_buffers(5000, uniform(400), uniform(2**16))), 0.012),
        (lambda: instances.with_gaps(instances.training_graph(40, 3)), 0.02),
    ],
    ids=["even lives", "mixed lives", "aligned and fixed", "gaps"],
)
def test_a_plan_goes_on_improving_and_is_the_same_each_time(make, excess):
    buffers = make()
    first = plan(buffers, time_limit=0)
    capacity = int(first.lower_bound * (1 + excess))
    result = plan(buffers, capacity, PATIENCE)
    assert first.size > capacity >= result.size
    assert plan(buffers, capacity, PATIENCE).offsets == result.offsets
