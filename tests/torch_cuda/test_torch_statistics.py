"""Statistics, snapshots, history and the profiler."""

import pickle
import random
import threading

import pytest
import simulator
import torch
from fresh_process import in_fresh_process
from torch.cuda import _memory_viz
from torch_cases import (
    MIB,
    check_accounts,
    empty,
    hooked,
    install,
    live_blocks,
    span,
    with_both_allocators,
)

import vmmem


def figures_of_blocks():
    kinds = "allocation", "active", "allocated_bytes", "active_bytes", "requested_bytes"
    return {k: v for k, v in torch.cuda.memory_stats().items() if k.partition(".")[0] in kinds}


@with_both_allocators
def test_blocks_are_counted_alike():
    # Otherwise PyTorch counts a remainder that is too small to split off as part of the block.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    choose, tensors, seen = random.Random(1), {}, []
    for step in range(300):
        size = choose.choice([0, 1, 512, 513, MIB, MIB + 1, choose.randrange(8 * MIB)])
        tensors[choose.randrange(20)] = empty(size)
        if step == 100:
            torch.cuda.reset_peak_memory_stats()
        if step == 200:
            torch.cuda.reset_accumulated_memory_stats()
        if step % 10 == 0:
            seen.append(figures_of_blocks())
    return seen, list(torch.cuda.memory_stats())


@with_both_allocators
def test_reserved_memory_and_its_peak():
    assert torch.cuda.memory_reserved() == 0
    kept = empty(1000)
    empty(64 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MIB
    assert 64 * MIB < torch.cuda.max_memory_reserved() <= 68 * MIB
    stats = torch.cuda.memory_stats_as_nested_dict()
    for figures in stats["reserved_bytes"].values():
        assert figures["allocated"] - figures["freed"] == figures["current"] <= figures["peak"]
    pools = stats["reserved_bytes"]
    assert pools["small_pool"]["current"] + pools["large_pool"]["current"] == 2 * MIB
    assert stats["segment"]["all"]["current"] >= 1
    assert stats["num_device_alloc"] > 0 < stats["num_device_free"]
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == 2 * MIB
    del kept
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()


@in_fresh_process
def test_a_peak_that_nobody_watched_is_still_counted():
    install(vmmem.PooledAllocator("cuda:0", cache_limit=0))
    empty(64 * MIB)
    torch.cuda.synchronize()
    vmmem.MemoryManager().clear()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (0, 64 * MIB)


@with_both_allocators
def test_the_summary():
    _kept = empty(4 * MIB), empty(100)
    lines = torch.cuda.memory_summary().splitlines()
    return len(lines), [line for line in lines if "Allocat" in line or "Requested" in line]


@with_both_allocators
def test_torch_accelerator_sees_the_same_allocator():
    memory = torch.accelerator.memory
    assert memory.memory_allocated() == 0
    tensor = empty(4 * MIB)
    assert memory.memory_stats()["allocated_bytes.large_pool.current"] == 4 * MIB
    assert memory.memory_reserved() == torch.cuda.memory_reserved() >= 4 * MIB
    assert memory.get_memory_info()[1] == torch.cuda.mem_get_info()[1]
    del tensor
    peak = memory.max_memory_allocated()
    memory.empty_cache()
    memory.reset_peak_memory_stats()
    memory.reset_accumulated_memory_stats()
    total = memory.memory_stats()["allocation.all.allocated"]
    return peak, memory.max_memory_allocated(), memory.max_memory_reserved(), total


@pytest.mark.parametrize("kind", ["PooledAllocator", "NaiveAllocator"])
@pytest.mark.parametrize("device", [0, pytest.param(2, marks=pytest.mark.sim)])
@in_fresh_process
def test_a_snapshot_accounts_for_every_byte(kind, device):
    vmmem.integrations.torch.install(getattr(vmmem, kind)(vmmem.cuda(device)))
    torch.cuda.set_device(device)
    choose, tensors = random.Random(2), {}
    streams = torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    for step in range(300):
        with torch.cuda.stream(choose.choice(streams)):
            tensors[choose.randrange(30)] = empty(int(2 ** choose.uniform(0, 23)))
        if step % 7 == 0:
            choose.choice(list(tensors.values())).record_stream(choose.choice(streams))
        if step % 50 == 0:
            torch.cuda.empty_cache()
        if step % 10 == 0:
            check_accounts()
            assert live_blocks(torch.cuda.memory_snapshot()) == sorted(map(span, tensors.values()))


@with_both_allocators
def test_a_segment_names_its_stream():
    side = torch.cuda.Stream()
    _default = empty(32 * MIB)
    with torch.cuda.stream(side):
        _other = empty(64 * MIB)
    segments = [s for s in torch.cuda.memory_snapshot() if s["allocated_size"]]
    streams = {s["allocated_size"]: s["stream"] for s in segments}
    assert streams == {32 * MIB: 0, 64 * MIB: side.cuda_stream}
    return sorted(segments[0]), sorted(segments[0]["blocks"][0])


def events_of_blocks(snapshot):
    return [e for e in snapshot["device_traces"][0] if not e["action"].startswith("segment")]


def allocate_here():
    return empty(4 * MIB)


@with_both_allocators
def test_history_has_events_and_stacks():
    _before = empty(100)
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = allocate_here()
    torch.cuda.memory._set_memory_metadata("a note")
    empty(32 * MIB)
    torch.cuda.empty_cache()
    snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
    (block,) = (
        b for s in snapshot["segments"] for b in s["blocks"] if b["address"] == kept.data_ptr()
    )
    assert "allocate_here" in [frame["name"] for frame in block["frames"]]
    traceback = torch.cuda.memory._allocation_traceback(kept.data_ptr())
    assert "allocate_here" in [frame["name"] for frame in traceback]
    events = snapshot["device_traces"][0]
    assert [e["time_us"] for e in events] == sorted(e["time_us"] for e in events)
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    growth = sum(signs.get(event["action"], 0) * event["size"] for event in events)
    assert 2 * MIB + growth == torch.cuda.memory_reserved()
    assert "alloc" in _memory_viz.trace(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)

    torch.cuda.memory._record_memory_history(None)
    empty(100)
    assert not torch.cuda.memory._snapshot()["device_traces"][0]
    return [
        (e["action"], e["size"], e["user_metadata"], e["frames"][0]["name"])
        for e in events_of_blocks(snapshot)
    ]


@with_both_allocators
def test_history_can_be_bounded_filtered_and_annotated():
    record = torch.cuda.memory._record_memory_history
    empty(100)
    record(context=None, max_entries=4, skip_actions=["free_completed"])
    for size in range(1, 10):
        tensor = empty(size)
    torch.cuda.memory._annotate_tensor(tensor, "the last")
    events = events_of_blocks(torch.cuda.memory._snapshot())
    return [(event["action"], event["size"], event["user_metadata"]) for event in events]


@with_both_allocators
def test_the_profiler_sees_each_block():
    cpu = [torch.profiler.ProfilerActivity.CPU]
    _kept = empty(512)
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        tensor = empty(1000)
        del tensor
        with pytest.raises(torch.OutOfMemoryError):
            empty(2**45)
    events = profile.profiler.kineto_results.events()
    return [(event.name(), event.nbytes()) for event in events if event.name().startswith("[")]


@with_both_allocators
def test_the_sanitizer_s_callbacks_hear_of_each_block():
    from torch.cuda import _gpu_trace

    heard = []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(heard.append)
    _gpu_trace.register_callback_for_memory_deallocation(heard.append)
    assert heard == [empty(100).data_ptr()] * 2


@with_both_allocators
def test_raw_allocations():
    side = torch.cuda.Stream()
    pointers = [torch.cuda.caching_allocator_alloc(1000, stream=s) for s in (None, side, 0)]
    assert all(pointer and pointer % (512 if hooked() else 256) == 0 for pointer in pointers)
    assert not torch.cuda.caching_allocator_alloc(0)
    allocated = torch.cuda.memory_allocated()
    for pointer in pointers:
        torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="Invalid device argument"):
        torch.cuda.memory_allocated(100)
    return allocated, torch.cuda.memory_allocated(), empty(0).data_ptr()


@with_both_allocators
def test_caching_can_be_switched_off():
    cached = empty(100)
    torch.cuda.memory.caching_allocator_enable(False)
    uncached = empty(100)
    seen = [torch.cuda.memory_allocated()]
    del cached
    torch.cuda.memory.caching_allocator_enable(True)
    del uncached
    return *seen, torch.cuda.memory_allocated()


@with_both_allocators
def test_threads_free_each_other_s_tensors():
    slots = [None] * 16

    def work(seed):
        choose = random.Random(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(1000):
                slots[choose.randrange(len(slots))] = empty(choose.randrange(1, 2 * MIB))
                if step % 200 == 0:
                    torch.cuda.memory_snapshot()
                    torch.cuda.empty_cache()

    torch.cuda.init()
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    slots.clear()
    check_accounts()
    stats = torch.cuda.memory_stats()
    return stats["allocation.all.freed"], stats["requested_bytes.all.freed"]


@pytest.mark.sim
@with_both_allocators
def test_a_warm_pass_and_its_statistics_make_no_driver_call():
    def one_pass():
        choose, tensors = random.Random(3), {}
        for _ in range(200):
            tensors[choose.randrange(20)] = empty(int(2 ** choose.uniform(0, 24)))
        return torch.cuda.memory_allocated(0)

    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            one_pass()
            one_pass()
            with simulator.counting_calls() as calls:
                one_pass()
        # torch.empty itself asks this, whatever the allocator.
        assert set(calls) <= {"cuDevicePrimaryCtxGetState"}
    return calls
