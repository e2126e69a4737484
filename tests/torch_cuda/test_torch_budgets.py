"""use_allocator(pool, hosts=True) with an allocator of a CUDA device."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulator
import stand_ins
import torch
from fresh_process import in_fresh_process
from support import run_python
from torch_cases import (
    MIB,
    allow,
    budget,
    capture_copies,
    check_accounts,
    device_bytes_in_use,
    empty,
    filled,
    hooked,
    install,
    live_blocks,
    new_pools,
    owner,
    read_late_on,
    span,
    values,
)

import vmmem


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.Context().run, function, *arguments).result()


# ---- Which tensors follow ----


@in_fresh_process
def test_the_innermost_budget_of_the_device_serves_and_gets_its_tensors_back():
    outer, naive = vmmem.PooledAllocator("cuda:0"), vmmem.NaiveAllocator("cuda:0")
    on_cpu, arrays_only = vmmem.PooledAllocator("cpu"), vmmem.PooledAllocator("cuda:0")
    allocators = [outer, naive, on_cpu, arrays_only]
    with budget(outer):
        assert hooked()
        assert not torch.cuda.is_initialized()
        with budget(on_cpu), vmmem.use_allocator(arrays_only):
            tensors = [empty(100), empty(100, "cpu")]
            with budget(naive):
                tensors += [empty(100), empty(100, "cpu")]
        tensors += [empty(100), empty(100, "cpu"), in_a_new_thread(empty, 100)]
        raw = torch.cuda.caching_allocator_alloc(100)
        assert outer.owns(raw)
    tensors.append(empty(100))
    expected = [outer, on_cpu, naive, on_cpu, outer, None, None, None]
    assert [owner(tensor, allocators) for tensor in tensors] == expected
    assert vmmem.MemoryManager().get_allocator("cuda:0").owns(tensors[-1].data_ptr())
    check_accounts()
    torch.cuda.caching_allocator_delete(raw)
    in_a_new_thread(tensors.clear)
    assert [allocator.stats().live_blocks for allocator in allocators] == [0] * 4


@pytest.mark.sim
@in_fresh_process
def test_each_device_has_its_own_budget():
    pools = [vmmem.PooledAllocator(vmmem.cuda(device)) for device in range(2)]
    with budget(pools[0]), budget(pools[1]):
        tensors = [empty(100, f"cuda:{device}") for device in range(3)]
    assert [owner(tensor, pools) for tensor in tensors] == [*pools, None]
    check_accounts()


@in_fresh_process
def test_each_task_has_its_own_budget():
    pools = new_pools(2)

    async def take_turns():
        return {
            owner(tensor, pools)
            for _ in range(3)
            for tensor in (empty(1), await asyncio.to_thread(empty, 1))
        }

    async def with_budget(pool):
        with budget(pool):
            return await take_turns()

    async def main():
        return await asyncio.gather(with_budget(pools[0]), take_turns(), with_budget(pools[1]))

    assert asyncio.run(main()) == [{pools[0]}, {None}, {pools[1]}]


@in_fresh_process
def test_the_backward_pass_follows_if_it_runs_on_the_calling_thread():
    (pool,) = new_pools(1)
    for on_workers in True, False:
        with budget(pool), torch.autograd.set_multithreading_enabled(on_workers):
            weight = torch.ones(1000).cuda().requires_grad_()
            (weight * weight).sum().backward()
        assert pool.owns(weight.grad.data_ptr()) != on_workers


@pytest.mark.parametrize("unified", [0, 1])
def test_cublas_keeps_its_workspaces_outside(unified):
    in_fresh_process(multiply_in_a_budget, env={"TORCH_CUBLASLT_UNIFIED_WORKSPACE": unified})()


def multiply_in_a_budget():
    (pool,) = new_pools(1)
    with budget(pool):
        layer, inputs = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            layer(inputs)  # by cuBLASLt
        result = inputs @ layer.weight
    assert pool.owns(result.data_ptr())
    del layer, inputs, result
    assert pool.stats().live_bytes == 0
    assert torch.cuda.memory_allocated() >= 2 * MIB


@in_fresh_process
def test_a_budget_serves_while_caching_is_off():
    (pool,) = new_pools(1)
    with budget(pool):
        torch.cuda.init()
        torch.cuda.memory.caching_allocator_enable(False)
        inside = empty(100)
    assert [owner(tensor, [pool]) for tensor in (inside, empty(100))] == [pool, None]
    del inside
    assert pool.stats().live_blocks == 0


# ---- Getting the hook in place ----


def test_pytorch_may_be_imported_inside_the_block():
    program = """
        pool = vmmem.PooledAllocator("cuda:0")
        with vmmem.use_allocator(pool, hosts=True):
            import torch
            tensor = torch.empty(1, device="cuda")
        print(pool.owns(tensor.data_ptr()))
    """
    assert run_python(program, env=stand_ins.environment()) == "True\n"


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("too late", r'already used CUDA.*install\(device="cuda"\)'),
        ("version", "upgrade it to 2.10"),
        ("basic hook", "basic hook is installed"),
        ("other library", "already 'pluggable'"),
    ],
)
@in_fresh_process
def test_a_block_that_pytorch_could_not_follow_is_refused(obstacle, reason):
    bridge, (pool,) = vmmem.integrations.torch, new_pools(1)
    bridge._shim.shim()
    if obstacle == "too late":
        empty(1)
    elif obstacle == "other library":
        torch.cuda.change_current_allocator(bridge._hooking._pluggable("cuda_alloc", "cuda_free"))
    else:
        torch.__version__ = "2.9.1"
    if obstacle == "basic hook":
        with pytest.warns(RuntimeWarning):
            bridge.install(device="cuda")
    with pytest.raises(vmmem.HookError, match=reason):
        budget(pool).__enter__()
    assert vmmem.empty(1, device="cuda:0").storage.allocator is not pool


# ---- Limits, streams and accounts ----


@in_fresh_process
def test_a_budget_has_its_own_limit():
    (pool,) = new_pools(1, limit=16 * MIB)
    install()
    lender = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(lender):
        empty(32 * MIB)
    allow(33 * MIB)
    with budget(pool):
        kept = empty(12 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match=r"16\.00 MiB allowed") as raised:
            empty(8 * MIB)
        assert owner(empty(4 * MIB), [pool])
    assert vmmem.is_out_of_memory(raised.value)
    assert (owner(kept, [pool]), pool.limit, pool.refusals) == (pool, 16 * MIB, 1)
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.sim
@in_fresh_process(env={"CUDA_SIM_MEMORY": 64 * MIB})
def test_a_full_device_takes_idle_memory_from_the_other_pools():
    (pool,) = new_pools(1)
    for _ in range(2):
        with budget(pool):
            empty(48 * MIB)
        empty(48 * MIB)
    check_accounts()


@in_fresh_process
def test_a_recorded_stream_keeps_a_budget_s_block():
    (pool,) = new_pools(1)

    def array_of_ones():
        return torch.from_dlpack(pool.empty(MIB, "uint8")).copy_(filled(MIB, 1))

    with budget(pool):
        assert read_late_on(torch.cuda.Stream(), lambda: filled(MIB, 1)) == {1}
        assert read_late_on(torch.cuda.Stream(), array_of_ones) == {1}


@in_fresh_process
def test_statistics_and_empty_cache_cover_every_pool_once():
    usual, first, second = pools = new_pools(3)
    install(usual)
    torch.cuda.memory._record_memory_history(context=None)
    tensors = []
    for pool, mib in (usual, 2), (first, 4), (second, 8):
        with budget(pool):
            tensors.append(empty(mib * MIB))
    assert [owner(tensor, pools) for tensor in tensors] == pools
    assert live_blocks(torch.cuda.memory_snapshot()) == sorted(map(span, tensors))
    check_accounts()
    del tensors[1:]
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (2 * MIB, 14 * MIB)
    torch.cuda.empty_cache()
    assert [pool.stats().reserved_bytes for pool in pools] == [2 * MIB, 0, 0]
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (2 * MIB, 14 * MIB)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == 2 * MIB
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    for action, mib in ("segment_map", 14), ("segment_unmap", 12):
        assert sum(event["size"] for event in events if event["action"] == action) == mib * MIB


@in_fresh_process
def test_a_pool_for_each_request_goes_with_its_last_tensor():
    for value in range(3):
        with budget(vmmem.PooledAllocator("cuda:0")):
            result = filled(2 * MIB, value)
            empty(64 * MIB)
        assert torch.cuda.memory_reserved() == 2 * MIB
        assert torch.cuda.max_memory_reserved() == 66 * MIB
        assert values(result) == {value}
        check_accounts()
        before = device_bytes_in_use()
        del result
        assert torch.cuda.memory_reserved() == 0
        assert simulator.ON_GPU or device_bytes_in_use() == before - 2 * MIB


@pytest.mark.sim
@in_fresh_process
def test_a_warm_budget_makes_no_more_driver_calls_than_the_usual_allocator():
    def warm_calls():
        empty(MIB)
        with simulator.counting_calls() as calls:
            empty(MIB)
        return calls

    (pool,) = new_pools(1)
    with budget(pool):
        inside = warm_calls()
    assert inside == warm_calls()


# ---- Private pools ----


@pytest.mark.parametrize("usual_kind", ["PooledAllocator", "NaiveAllocator"])
@in_fresh_process
def test_graphs_that_share_a_pool_each_take_from_their_own_budget(usual_kind):
    install(getattr(vmmem, usual_kind)("cuda:0"))
    pools, source = new_pools(2), filled(4 * MIB, 1)
    with budget(pools[0]):
        first, first_result, _ = capture_copies(source)
    plain, plain_result, _ = capture_copies(first_result, pool=first.pool())
    last = torch.cuda.CUDAGraph()
    with torch.cuda.graph(last, pool=first.pool()), budget(pools[1]):
        result = plain_result.clone().clone()
    results = [first_result, plain_result, result]
    assert [owner(tensor, pools) for tensor in results] == [pools[0], None, pools[1]]
    assert live_blocks(torch.cuda.memory_snapshot(first.pool())) == sorted(map(span, results))
    torch.cuda.empty_cache()
    with budget(pools[0]):
        bystander = filled(8 * MIB, 9)
    del pools
    for graph in first, plain, last:
        graph.replay()
    assert (values(result), values(bystander)) == ({1}, {9})
    check_accounts()
    del first, plain, last, graph, first_result, plain_result, result, results, bystander, source
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_fresh_process
def test_a_checkpoint_brings_a_budget_s_blocks_back():
    (pool,) = new_pools(1)
    with budget(pool):
        graph, result, _ = capture_copies(filled(MIB, 1))
    checkpoint, address = torch._C._cuda_getCheckpointState(0, graph.pool()), result.data_ptr()
    del result
    for _ in range(2):  # the second time, it frees the block first
        torch._C._cuda_setCheckpointPoolState(0, checkpoint, [], [])
        assert pool.owns(address)
    torch.cuda.caching_allocator_delete(address)
    assert pool.stats().live_blocks == 0


@in_fresh_process
def test_a_mem_pool_follows_unless_only_pytorch_s_allocator_can_serve_it():
    pool, other = pools = new_pools(2)
    with budget(pool):
        for private, expected in (
            (torch.cuda.MemPool(), pool),
            (torch.cuda.MemPool(no_split=True), None),
            (vmmem.integrations.torch.mem_pool(other), other),
            (vmmem.integrations.torch.mem_pool(pool), pool),
        ):
            with torch.cuda.use_mem_pool(private):
                tensor = empty(16 * MIB)
            assert owner(tensor, pools) is expected
            assert live_blocks(private.snapshot()) == [span(tensor)]
            check_accounts()
    refusal = pytest.raises(RuntimeError, match=r"cannot serve a graph or a MemPool.*naive")
    private = torch.cuda.MemPool()
    with budget(vmmem.NaiveAllocator("cuda:0")), torch.cuda.use_mem_pool(private), refusal:
        empty(1)
