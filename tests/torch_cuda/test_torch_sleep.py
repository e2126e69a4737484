"""Pools that sleep under PyTorch, and eviction when it runs out of memory."""

import sys
import threading

import pytest
import simulator
import torch
from fresh_process import COMPUTES_VALUES, in_fresh_process
from torch_cases import (
    MIB,
    budget,
    check_accounts,
    device_bytes_in_use,
    empty,
    filled,
    install,
    live_blocks,
    new_pools,
    span,
    values,
)

import vmmem


def new_model():
    torch.manual_seed(0)
    layers = (torch.nn.Linear(1024, 1024) for _ in range(3))
    return torch.nn.Sequential(*layers).requires_grad_(False)


def contents(tensors):
    return [(tensor.data_ptr(), tensor.cpu().numpy().tobytes()) for tensor in tensors]


def sleep_and_check_that_it_is_free(pool, **options):
    reserved, before = pool.stats().reserved_bytes, device_bytes_in_use()
    pool.sleep(**options)
    assert reserved > 0
    # Other processes may share a real GPU.
    assert simulator.ON_GPU or before - device_bytes_in_use() >= 0.98 * reserved


@pytest.mark.parametrize("route", ["budget", "graph in the budget", "install"])
@in_fresh_process
def test_a_model_and_its_graph_are_the_same_after_waking(route):
    (pool,) = new_pools(1)
    install(pool if route == "install" else None)
    with vmmem.use_allocator(pool, hosts=route != "install"):
        model = new_model().cuda()
    weights, inputs = list(model.parameters()), torch.ones(4, 1024).cuda()
    expected, before = model(inputs).cpu(), contents(weights)
    graph, zeros = torch.cuda.CUDAGraph(), torch.zeros(1024, 1024).cuda()
    with vmmem.use_allocator(pool, hosts=route == "graph in the budget"), torch.cuda.graph(graph):
        outputs, copy = model(inputs), weights[0].clone().clone()
    assert pool.owns(copy.data_ptr()) == (route != "budget")
    for _ in range(2):
        graph.replay()  # sleep must wait for these two
        copy.copy_(zeros)
        sleep_and_check_that_it_is_free(pool)
        assert route != "install" or simulator.ON_GPU or device_bytes_in_use() == 0
        pool.wake()
        assert contents(weights) == before
        assert values(copy) == {0}
        graph.replay()
        assert copy.cpu().numpy().tobytes() == before[0][1]
        if COMPUTES_VALUES:
            torch.testing.assert_close(outputs.cpu(), expected)
        check_accounts()


@pytest.mark.sim
@in_fresh_process(env={"CUDA_SIM_MEMORY": 64 * MIB})
def test_weights_are_kept_and_a_cache_is_dropped_while_other_work_takes_the_device():
    weights_pool, cache_pool = new_pools(2)
    with budget(weights_pool):
        weights = filled(24 * MIB, 1)
    with budget(cache_pool):
        cache = filled(24 * MIB, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.copy_(weights)
    sleep_and_check_that_it_is_free(weights_pool)
    sleep_and_check_that_it_is_free(cache_pool, keep=False)
    other = filled(60 * MIB, 3)
    with pytest.raises(vmmem.OutOfMemoryError):
        weights_pool.wake()
    assert values(other) == {3}
    del other  # waking must take the memory that this leaves idle
    weights_pool.wake()
    cache_pool.wake()
    assert 2 not in values(cache)
    graph.replay()
    assert values(cache) == {1}
    check_accounts()


@pytest.mark.parametrize("route", ["budget", "install"])
@in_fresh_process
def test_what_pytorch_can_do_while_a_pool_sleeps(route):
    (pool,) = new_pools(1)
    install(pool if route == "install" else None)
    torch.cuda.memory._record_memory_history(context=None)
    with vmmem.use_allocator(pool, hosts=route == "budget"):
        kept, dropped, private = filled(4 * MIB, 1), filled(8 * MIB, 2), torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(private):
            empty(2 * MIB)
        dropped.record_stream(torch.cuda.Stream())
        pool.sleep()
        with pytest.raises(RuntimeError, match="asleep") as raised:
            empty(1)
        with pytest.raises(RuntimeError, match="asleep"), torch.cuda.use_mem_pool(private):
            empty(1)
    assert not vmmem.is_out_of_memory(raised.value)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (12 * MIB, 0)
    assert torch.cuda.memory_snapshot() == []
    del dropped, private, raised
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (4 * MIB, 0)
    pool.wake()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (4 * MIB, 14 * MIB)
    assert live_blocks(torch.cuda.memory_snapshot()) == [span(kept)]
    assert values(kept) == {1}
    check_accounts()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    for action, mib in ("segment_map", 18), ("segment_unmap", 14):
        assert sum(event["size"] for event in events if event["action"] == action) == mib * MIB


@in_fresh_process
def test_a_pool_may_be_dropped_in_its_sleep_but_cannot_sleep_during_a_capture():
    (pool,), graph = new_pools(1), torch.cuda.CUDAGraph()
    with budget(pool):
        tensor = filled(4 * MIB, 1)
    with torch.cuda.graph(graph):
        with pytest.raises(vmmem.DeviceError, match="capture"):
            pool.sleep()
        copy = tensor.clone()
    graph.replay()
    pool.sleep()
    del pool, tensor
    assert values(copy) == {1}
    check_accounts()


@pytest.mark.parametrize("route", ["budget", "install"])
@in_fresh_process
def test_a_callback_evicts_tensors_to_make_room(route):
    (pool,), cached, unraisable = new_pools(1, limit=16 * MIB), [], []
    install(pool if route == "install" else None)
    torch.cuda.memory._record_memory_history()
    sys.unraisablehook = unraisable.append

    def use_the_allocator():
        del cached[0]
        torch.cuda.empty_cache()
        torch.cuda.memory_snapshot()

    def evict(nbytes):
        assert nbytes == 8 * MIB
        cached.pop(0)
        thread = threading.Thread(target=use_the_allocator)  # it would wait for any lock of ours
        thread.start()
        thread.join()
        return True

    pool.on_out_of_memory = evict
    with vmmem.use_allocator(pool, hosts=route == "budget"):
        cached += [empty(4 * MIB) for _ in range(4)]
        tensor = filled(8 * MIB, 1)
        assert (len(cached), values(tensor), unraisable) == (2, {1}, [])
        assert torch.cuda.memory_stats()["num_ooms"] == 0
        check_accounts()
        with pytest.raises(torch.OutOfMemoryError):
            empty(2 * MIB)
    assert [type(report.exc_value) for report in unraisable] == [AssertionError]
