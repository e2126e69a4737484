"""What the tests of the CUDA hook share.

On the simulated driver kernels do nothing, so these tests move their data with copies.
"""

import functools

import torch
import witness
from fresh_process import call

import vmmem

MIB = 2**20


def install(allocator=None):
    hook = vmmem.integrations.torch.install(allocator, device="cuda")
    assert torch.cuda.get_allocator_backend() == "vmmem"
    return hook


def budget(allocator):
    return vmmem.use_allocator(allocator, hosts=True)


def new_pools(count, **settings):
    return [vmmem.PooledAllocator("cuda:0", **settings) for _ in range(count)]


def owner(tensor, allocators):
    return next((each for each in allocators if each.owns(tensor.data_ptr())), None)


def device_bytes_in_use():
    free, total = torch.cuda.mem_get_info()
    return total - free


def hooked():
    return torch.cuda.get_allocator_backend() == "vmmem"


def with_both_allocators(test=None, *, env=None):
    """Runs a test in one process with PyTorch's allocator, and in another with vmmem's. It must
    pass in both, and return the same."""
    if test is None:
        return functools.partial(with_both_allocators, env=env)

    def body(with_vmmem, **parameters):
        if with_vmmem:
            install()
        return test(**parameters)

    @functools.wraps(test)
    def compare(**parameters):
        expected = call(test, False, env=env, **parameters)
        assert call(test, True, env=env, **parameters) == expected

    compare.body = body
    return compare


def allow(nbytes):
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])


def empty(nbytes, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def filled(nbytes, value, device="cuda"):
    """A tensor that is ready for any stream."""
    tensor = torch.full((nbytes,), value, dtype=torch.uint8).to(device)
    torch.cuda.current_stream(device).synchronize()
    return tensor


def values(tensor):
    return set(tensor.cpu().numpy().tobytes())


def keep_busy():
    """Delays the current stream on a GPU. On the simulated driver, work waits anyway."""
    torch.cuda._sleep(10**8)


def overlap(first, second):
    """Each is an address and a size."""
    return first[0] < sum(second) and second[0] < sum(first)


def span(tensor):
    return tensor.data_ptr(), tensor.nbytes


def read_late_on(stream, make_tensor):
    """Queues a copy of a tensor of ones on `stream`, drops the tensor, and tries to overwrite it.
    Returns what the copy read."""
    tensor = make_tensor()
    device, result = tensor.device, filled(tensor.nbytes, 0, stream.device)
    with torch.cuda.stream(stream):
        keep_busy()
        witness.ok(
            witness.driver.cuMemcpyAsync(
                result.data_ptr(), tensor.data_ptr(), tensor.nbytes, stream.cuda_stream
            )
        )
    tensor.record_stream(stream)
    del tensor
    _others = [filled(result.nbytes, 2, device) for _ in range(3)]
    stream.synchronize()
    return values(result)


def capture_copies(source, **options):
    """A graph that copies `source` through temporaries, its result, and a temporary's span."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        first = source.clone()
        second, temporary = first.clone(), span(first)
        del first
        result = second.clone()
        del second
    return graph, result, temporary


def live_blocks(segments):
    """The address and the requested size of each allocated block in a snapshot."""
    return sorted(
        (block["address"], block["requested_size"])
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    )


def check_accounts():
    """A snapshot's blocks must tile its segments, and both must add up to the statistics."""
    for device in range(torch.cuda.device_count()):
        segments = [s for s in torch.cuda.memory_snapshot() if s["device"] == device]
        end = 0
        for segment in sorted(segments, key=lambda segment: segment["address"]):
            assert segment["address"] >= end
            end = segment["address"] + segment["total_size"]
            assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        stats = torch.cuda.memory_stats(device)
        assert sum(s["total_size"] for s in segments) == stats["reserved_bytes.all.current"]
        assert sum(s["allocated_size"] for s in segments) == stats["allocated_bytes.all.current"]
        assert len(live_blocks(segments)) == stats["allocation.all.current"]
