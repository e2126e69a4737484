"""CUDA graphs, and torch.compile's graph trees."""

import gc
import threading

import pytest
import torch
import witness
from fresh_process import COMPUTES_VALUES, in_fresh_process
from torch_cases import (
    MIB,
    allow,
    capture_copies,
    check_accounts,
    empty,
    filled,
    install,
    live_blocks,
    overlap,
    span,
    values,
    with_both_allocators,
)

import vmmem


def replays_correctly(nbytes, **options):
    source = filled(nbytes, 1)
    graph, result, _ = capture_copies(source, **options)
    torch.cuda.empty_cache()
    bystanders = [filled(nbytes, 9) for _ in range(4)]
    for value in 2, 3:
        source.copy_(filled(nbytes, value))
        graph.replay()
        assert values(result) == {value}
    assert all(values(bystander) == {9} for bystander in bystanders)
    check_accounts()
    assert span(result) in live_blocks(torch.cuda.memory_snapshot(graph.pool()))
    del graph
    torch.cuda.empty_cache()
    assert values(result) == {3}
    del source, result, bystanders
    torch.cuda.empty_cache()


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
@with_both_allocators
def test_a_graph_keeps_its_memory_until_it_ends(mode):
    for nbytes in 100, 5 * MIB:
        replays_correctly(nbytes, capture_error_mode=mode)
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@with_both_allocators
def test_capturing_on_an_external_stream():
    replays_correctly(MIB, stream=torch.cuda.ExternalStream(int(witness.new_bare_stream())))
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("kind", "device"),
    [("NaiveAllocator", 0), pytest.param("PooledAllocator", 2, marks=pytest.mark.sim)],
)
@in_fresh_process
def test_graphs_with_no_virtual_memory(kind, device):
    vmmem.integrations.torch.install(getattr(vmmem, kind)(vmmem.cuda(device)))
    torch.cuda.set_device(device)
    replays_correctly(5 * MIB)
    assert torch.cuda.memory_reserved() == 0


@with_both_allocators
def test_a_capture_reuses_what_it_frees():
    source, graph = filled(16 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source
        for _ in range(20):
            result = result.clone()
    graph.replay()
    assert values(result) == {1}
    pools = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert 32 * MIB <= pools[graph.pool()]["all"]["current"] <= 34 * MIB


@with_both_allocators
def test_graphs_share_a_pool_until_the_last_one_ends():
    source = filled(16 * MIB, 1)
    first, first_result, _ = capture_copies(source)
    alone = torch.cuda.memory_reserved()
    second, second_result, _ = capture_copies(first_result, pool=first.pool())
    assert torch.cuda.memory_reserved() <= alone + 16 * MIB
    first.replay()
    del first
    torch.cuda.empty_cache()
    bystander = filled(48 * MIB, 9)
    second.replay()
    assert (values(second_result), values(bystander)) == ({1}, {9})


@with_both_allocators
def test_separate_graphs_share_nothing():
    source = filled(MIB, 1)
    _first, _, temporary = capture_copies(source)
    _second, result, other_temporary = capture_copies(source)
    assert not overlap(temporary, other_temporary)
    assert not overlap(temporary, span(result))


@with_both_allocators
def test_a_capture_forks_and_joins():
    source, side, graph = filled(4 * MIB, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    zeros, outsider = filled(4 * MIB, 0), filled(4 * MIB, 5)
    with torch.cuda.graph(graph):
        main, shared = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = shared.clone()
        shared.record_stream(side)
        outsider.record_stream(side)
        place = span(shared)
        del shared, outsider
        later = zeros.clone()
        assert not overlap(place, span(later))
        main.wait_stream(side)
    graph.replay()
    assert (values(result), values(later)) == ({1}, {0})
    assert span(result) in live_blocks(torch.cuda.memory_snapshot(graph.pool()))
    del source, zeros, graph, result, later
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@with_both_allocators
def test_another_thread_allocates_during_a_capture():
    source, graph, made = filled(MIB, 1), torch.cuda.CUDAGraph(), []
    side = torch.cuda.Stream()

    def allocate():
        with torch.cuda.stream(side):
            made.append(empty(32 * MIB))
            try:
                empty(2**45)
            except torch.OutOfMemoryError:
                made.append("refused")

    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = source.clone()
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
    graph.replay()
    assert (values(result), made[1]) == ({1}, "refused")
    assert span(made[0]) not in live_blocks(torch.cuda.memory_snapshot(graph.pool()))


@with_both_allocators
def test_running_out_of_memory_leaves_the_capture_intact():
    source, graph = filled(MIB, 1), torch.cuda.CUDAGraph()
    ended = capture_copies(source)
    with torch.cuda.graph(graph):
        del ended  # its memory could be had back, but only by waiting for the device
        with pytest.raises(torch.OutOfMemoryError):
            empty(2**45)
        result = source.clone()
    graph.replay()
    assert values(result) == {1}


@with_both_allocators
def test_an_ended_graph_s_memory_is_found_when_it_is_needed():
    source = filled(32 * MIB, 1)
    allow(105 * MIB)
    graph, result, _ = capture_copies(source)
    graph.replay()
    del graph, result
    tensor = filled(64 * MIB, 2)
    torch.cuda.synchronize()
    assert values(tensor) == {2}


@with_both_allocators
def test_make_graphed_callables():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32).cuda(), torch.nn.Linear(32, 4).cuda()
    samples = [(torch.randn(8, n).cuda().requires_grad_(),) for n in (16, 32)]
    inputs = torch.randn(8, 16).cuda().requires_grad_()
    expected = layers[1](layers[0](inputs)).detach()
    first, second = torch.cuda.make_graphed_callables(layers, tuple(samples))
    for _ in range(3):
        result = second(first(inputs))
        result.sum().backward()
    check_accounts()
    if COMPUTES_VALUES:
        torch.testing.assert_close(result, expected)
        return inputs.grad.tolist()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def restores_a_checkpoint():
    source = filled(MIB, 1)
    graph, result, _ = capture_copies(source)
    pool, place = graph.pool(), span(result)
    checkpoint = torch._C._cuda_getCheckpointState(0, pool)
    del result
    _later, stale, _ = capture_copies(source, pool=pool)
    storage = stale.untyped_storage()
    torch._C._cuda_setCheckpointPoolState(0, checkpoint, [storage._cdata], [])
    assert [address for address, _ in live_blocks(torch.cuda.memory_snapshot(pool))] == [place[0]]
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {place[0]})
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, set())
    del stale, storage
    _next, result, temporary = capture_copies(source, pool=pool)
    assert not overlap(place, span(result))
    assert not overlap(place, temporary)
    torch.cuda.caching_allocator_delete(place[0])
    check_accounts()
    return torch.cuda.memory_allocated()


@with_both_allocators
def test_a_checkpoint_brings_blocks_back():
    return restores_a_checkpoint()


@in_fresh_process
def test_a_checkpoint_with_a_naive_allocator():
    install(vmmem.NaiveAllocator("cuda:0"))
    assert restores_a_checkpoint() == 2 * MIB


@with_both_allocators
def test_a_graph_tree_branches():
    from torch._inductor import config, cudagraph_trees

    config.triton.slow_path_cudagraph_asserts = True

    def graphed(copies, example, static=()):
        def model(inputs):
            (tensor,) = inputs
            inputs.clear()
            return [tensor.clone().clone() for _ in range(copies)]

        options = {"device_index": 0, "is_backward": False, "is_inference": True}
        options["stack_traces"] = [None] * copies
        return cudagraph_trees.cudagraphify_impl(model, [example], static, **options)

    # A static input is used where it is. Any other would be copied in by a kernel.
    source = empty(MIB)
    root, left, right = graphed(2, source, [0]), graphed(1, source), graphed(3, source)
    for value, branch in enumerate([left] * 3 + [right] * 3 + [left, right]):
        torch.compiler.cudagraph_mark_step_begin()
        kept, passed_on = root([source.copy_(filled(MIB, value))])
        results = branch([passed_on])
        assert [values(tensor) for tensor in (kept, *results)] == [{value}] * (1 + len(results))
        del kept, passed_on, results
    manager = cudagraph_trees.get_manager(0)
    counts = manager.debug_checkpointing_counter, manager.new_graph_id().id
    assert counts[0] > 0
    del root, left, right, branch, manager, source
    cudagraph_trees.reset_cudagraph_trees()
    gc.collect()
    torch.cuda.empty_cache()
    return counts, torch.cuda.memory_reserved()


@with_both_allocators
def test_torch_compile_with_graphs():
    from torch._inductor import cudagraph_trees

    def model(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos() + 1

    compiled, x = torch.compile(model, backend="cudagraphs"), torch.randn(1000).cuda()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        result = compiled(x)
    if COMPUTES_VALUES:
        torch.testing.assert_close(result, model(x))
    check_accounts()
    graphs = cudagraph_trees.get_manager(0).new_graph_id().id
    assert graphs > 0
    return graphs
