"""Sending tensors to other processes, and borrowing memory from PyTorch."""

import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from fresh_process import in_fresh_process
from torch_cases import MIB, empty, filled, install, keep_busy, values, with_both_allocators

import vmmem

# Reads the tensors that it is sent, and zeroes them.
RECEIVER = """
import pickle, sys, torch, vmmem
vmmem.integrations.torch.install(device="cuda")
tensors = pickle.load(sys.stdin.buffer)
seen = [set(tensor.cpu().tolist()) for tensor in tensors]
for tensor in tensors:
    tensor.record_stream(torch.cuda.Stream())
    tensor.copy_(torch.zeros_like(tensor, device="cpu"))
torch.cuda.synchronize()
del tensor, tensors
pickle.dump(seen, sys.stdout.buffer)
"""


def send(tensors):
    message = bytes(ForkingPickler.dumps(tensors))
    torch.cuda.synchronize()
    command = [sys.executable, "-P", "-c", RECEIVER]
    return pickle.loads(subprocess.check_output(command, input=message))


@in_fresh_process
def test_receiving_from_pytorch_s_allocator():
    tensors = [filled(1000, 1), filled(1000, 2)]
    assert send(tensors) == [{1}, {2}]
    assert [values(tensor) for tensor in tensors] == [{0}, {0}]


@in_fresh_process
def test_sending_from_a_naive_allocator():
    install(vmmem.NaiveAllocator("cuda:0"))
    tensors = [filled(1000, value) for value in range(1, 5)]
    assert send(tensors) == [{1}, {2}, {3}, {4}]
    assert [values(tensor) for tensor in tensors] == [{0}] * 4
    del tensors
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0


@in_fresh_process
def test_pooled_memory_is_refused_with_a_way_round_that_works():
    install()
    tensor = filled(1000, 7)
    with pytest.raises(RuntimeError, match="cannot send this tensor to another process") as caught:
        ForkingPickler.dumps(tensor)
    advice = [line[4:] for line in str(caught.value).splitlines() if line.startswith("    ")]
    names = {"vmmem": vmmem, "torch": torch, "tensor": tensor}
    exec("\n".join(advice), names)
    assert send([names["tensor"]]) == [{7}]
    assert (values(names["tensor"]), values(tensor)) == ({0}, {7})


@with_both_allocators
def test_borrowing_follows_pytorch_s_streams():
    backend = vmmem.integrations.torch.backend("cuda:0")
    allocator = vmmem.NaiveAllocator("cuda:0", backend=backend)
    current, other, result = torch.cuda.Stream(), torch.cuda.Stream(), filled(MIB, 1)
    with torch.cuda.stream(current):
        x = allocator.empty(MIB, "uint8", zero=True)
        named = allocator.empty(100, stream=other.cuda_stream)
        with pytest.raises(vmmem.OutOfMemoryError):
            allocator.empty(2**45, "uint8")
    assert x.in_same_stream(current.cuda_stream)
    assert named.in_same_stream(other.cuda_stream)
    allocated = torch.cuda.memory_allocated()
    current.synchronize()
    with torch.cuda.stream(other):
        keep_busy()
        result.copy_(torch.from_dlpack(x))
    x.record_stream(other.cuda_stream)
    del x, named
    with torch.cuda.stream(current):
        filled(MIB, 2)
    other.synchronize()
    assert values(result) == {0}
    del result
    backend.empty_cache()
    return allocated, torch.cuda.memory_reserved()


@with_both_allocators
def test_scratch_memory_on_a_device():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), vmmem.integrations.torch.scratch("cuda:0") as scratch:
        x = scratch.empty(MIB, zero=True)
        assert x.in_same_stream(side.cuda_stream)
        assert not x.numpy().any()
        allocated = torch.cuda.memory_allocated()
        x.record_stream(None)
    return allocated, torch.cuda.memory_allocated(), empty(1).nbytes


@in_fresh_process
def test_borrowed_pinned_memory_goes_back_only_after_its_copies():
    torch.cuda.init()
    backend, stream = vmmem.integrations.torch.backend("pinned"), vmmem.Stream()
    allocator = vmmem.NaiveAllocator("pinned", backend=backend)
    staging = allocator.empty(MIB, "uint8", zero=True)
    assert torch.from_numpy(np.asarray(staging)).is_pinned()
    on_device = staging.copyto("cuda:0", stream=stream)
    del staging
    torch.ones(MIB, dtype=torch.uint8, pin_memory=True)
    assert not on_device.numpy().any()
    allocator.release()
    backend.empty_cache()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 0
