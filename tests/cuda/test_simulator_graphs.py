"""The simulated driver's captures and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import simulator
import witness
from bare_driver import (
    DIRT,
    PAGE,
    allocated,
    assert_refused,
    assert_violation,
    current_context,  # noqa: F401
    mapped,
    recorded_event,
)
from witness import capturing, driver, new_bare_stream, ok, queue_copy, queue_fill, queue_wait

pytestmark = pytest.mark.sim


@pytest.fixture
def main():
    return new_bare_stream()


@pytest.fixture
def side():
    return new_bare_stream()


def begin(stream):
    ok(driver.cuStreamBeginCapture(stream, witness.GLOBAL_CAPTURE))


def assert_broken(stream):
    assert_refused(driver.cuStreamEndCapture(stream), "STREAM_CAPTURE_INVALIDATED")


def capture_id(stream):
    status, id, *_ = ok(driver.cuStreamGetCaptureInfo(stream))
    return int(id) if status else None


def launch(graph, stream):
    return driver.cuGraphLaunch(ok(driver.cuGraphInstantiate(graph.handle, 0)), stream)


def test_a_graph_replays_its_work_when_something_waits_for_it(main, side):
    x, y, z, calls = allocated(), allocated(), allocated(), []
    with capturing(main) as graph:
        queue_copy(y, x, main)
        ok(witness.launch_copy_kernel(z.data_ptr, y.data_ptr, 8, 0, main))
        queue_fill(x, 0, main)
        witness.launch_host_function(main, lambda: calls.append("called"))
    assert graph.node_count() == 4
    assert y.value(main) == DIRT

    for value, stream in enumerate([main, side, None], 1):
        queue_fill(x, value, stream)
        graph.launch(stream)
        assert len(calls) == value - 1
        assert (x.value(stream), z.value(stream), len(calls)) == (0, value, value)


def test_a_launch_follows_the_last_one_and_outlives_its_graph(main, side):
    x, y = allocated(), allocated()
    with capturing(main) as graph:
        queue_copy(y, x, main)
        queue_fill(x, 1, main)
    graph.launch(main)
    graph.launch(side)
    graph.destroy()
    assert y.value(side) == 1
    assert_violation(driver.cuGraphLaunch(graph.executable, main))
    assert_violation(driver.cuGraphDestroy(graph.handle))


def test_forked_streams_share_an_id_until_the_end(main, side):
    with capturing(main):
        first = capture_id(main)
        assert capture_id(side) is None
        queue_wait(side, main)
        assert capture_id(side) == first
    assert capture_id(side) is None
    with capturing(main):
        assert capture_id(main) not in (first, None)


@pytest.mark.parametrize(("has_edge", "seen"), [(True, 1), (False, DIRT)])
@pytest.mark.parametrize("reader", ["main", "side"])
def test_the_first_launch_exposes_a_missing_edge(main, side, reader, has_edge, seen):
    x, y = allocated(), allocated()
    reader, writer = (main, side) if reader == "main" else (side, main)
    with capturing(main) as graph:
        queue_wait(side, main)
        queue_fill(y, 0, reader)
        queue_fill(x, 1, writer)
        if has_edge:
            queue_wait(reader, writer)
        queue_copy(y, x, reader)
        queue_wait(main, side)
    graph.launch(main)
    assert y.value(main) == seen


def test_each_launch_begins_with_another_branch(main):
    branches, order = [new_bare_stream() for _ in range(3)], []
    with capturing(main) as graph:
        for index, branch in enumerate(branches):
            queue_wait(branch, main)
            witness.launch_host_function(branch, lambda index=index: order.append(index))
        for branch in branches:
            queue_wait(main, branch)
    for _ in branches:
        graph.launch(main)
    witness.synchronize()
    assert order[::3] == [2, 1, 0]


def test_a_fork_must_be_joined(main, side):
    x = allocated()
    begin(main)
    queue_wait(side, main)
    queue_wait(main, side)
    queue_fill(x, 1, side)
    assert_violation(driver.cuStreamEndCapture(main), "STREAM_CAPTURE_UNJOINED")
    assert capture_id(main) is capture_id(side) is None


def test_two_captures_cannot_merge(main, side):
    begin(main)
    begin(side)
    merging = driver.cuStreamWaitEvent(main, recorded_event(side), 0)
    assert_violation(merging, "STREAM_CAPTURE_MERGE")
    assert_broken(main)
    assert_broken(side)


def test_a_capture_and_the_outside_cannot_wait_for_each_other(main, side):
    outside = recorded_event(side)
    begin(main)
    inside = recorded_event(main)
    assert_violation(driver.cuStreamWaitEvent(main, outside, 0), "STREAM_CAPTURE_ISOLATION")
    assert_broken(main)
    assert_violation(driver.cuStreamWaitEvent(side, inside, 0))
    assert_violation(driver.cuEventQuery(inside), "CAPTURED_EVENT")


# Each is given the stream that began the capture, and a blocking one that was forked from it.
BREAKING_CALLS = {
    "an unsafe call": (lambda main, side: driver.cuMemAlloc(8), "UNSUPPORTED"),
    "a wait for the device": (lambda main, side: driver.cuCtxSynchronize(), "UNSUPPORTED"),
    "a query of the fork": (lambda main, side: driver.cuStreamQuery(side), "UNSUPPORTED"),
    "destroying the origin": (lambda main, side: driver.cuStreamDestroy(main), "UNSUPPORTED"),
    "ending on the fork": (lambda main, side: driver.cuStreamEndCapture(side), "UNMATCHED"),
    "the legacy stream": (
        lambda main, side: driver.cuEventRecord(ok(driver.cuEventCreate(0)), 0),
        "IMPLICIT",
    ),
}


@pytest.mark.parametrize("name", BREAKING_CALLS)
def test_a_call_breaks_the_whole_capture(main, name):
    x, side, (call, error) = allocated(), new_bare_stream(0), BREAKING_CALLS[name]
    begin(main)
    queue_wait(side, main)
    assert_violation(call(main, side), f"STREAM_CAPTURE_{error}")
    assert_refused(driver.cuMemsetD8Async(x.data_ptr, 1, 8, side), "STREAM_CAPTURE_INVALIDATED")
    assert_broken(main)


def test_the_legacy_stream_cannot_join_a_capture(main):
    begin(main)
    joining = driver.cuStreamWaitEvent(0, recorded_event(main), 0)
    assert_violation(joining, "STREAM_CAPTURE_IMPLICIT")
    assert_broken(main)


def test_only_a_relaxed_capture_ends_on_another_thread(main):
    with ThreadPoolExecutor(1) as thread:
        ok(driver.cuStreamBeginCapture(main, witness.RELAXED_CAPTURE))
        ok(thread.submit(driver.cuStreamEndCapture, main).result())
        begin(main)
        ending = thread.submit(driver.cuStreamEndCapture, main).result()
    assert_violation(ending, "STREAM_CAPTURE_WRONG_THREAD")


def test_memory_can_be_mapped_in_a_relaxed_capture_even_if_that_synchronises(main):
    with simulator.settings(synchronize=1), capturing(main, witness.RELAXED_CAPTURE) as graph:
        x = mapped()
        queue_fill(x, 1, main)
    graph.launch(main)
    assert x.value(main) == 1


def test_a_graph_needs_its_addresses_mapped(main):
    x = mapped()
    with capturing(main) as graph:
        queue_fill(x, 1, main)
    graph.launch(main)
    assert_violation(driver.cuMemUnmap(x.data_ptr, PAGE))
    witness.synchronize()
    ok(driver.cuMemUnmap(x.data_ptr, PAGE))
    assert_violation(launch(graph, main), "ILLEGAL_ADDRESS")

    mapped(x.data_ptr)
    graph.launch(main)
    assert x.value(main) == 1
    ok(driver.cuMemUnmap(x.data_ptr, PAGE))
    ok(driver.cuMemAddressFree(x.data_ptr, PAGE))
    assert_violation(launch(graph, main), "ILLEGAL_ADDRESS")


def test_a_graph_faults_on_freed_memory_even_if_its_address_is_used_again(main):
    x = allocated()
    with capturing(main) as graph:
        queue_fill(x, 1, main)
    ok(driver.cuMemFree(x.data_ptr))
    assert_violation(launch(graph, main), "ILLEGAL_ADDRESS")
    allocated()
    assert_violation(launch(graph, main), "ILLEGAL_ADDRESS")
