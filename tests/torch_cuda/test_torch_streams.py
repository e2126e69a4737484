"""Streams, host functions, and several devices."""

import numpy as np
import pytest
import simulator
import torch
import witness
from fresh_process import COMPUTES_VALUES, in_fresh_process
from torch_cases import (
    MIB,
    check_accounts,
    empty,
    filled,
    install,
    keep_busy,
    read_late_on,
    values,
    with_both_allocators,
)

import vmmem


@pytest.mark.parametrize("nbytes", [100, 4 * MIB])
@with_both_allocators
def test_a_recorded_stream_keeps_the_block(nbytes):
    external = torch.cuda.ExternalStream(int(witness.new_bare_stream()))
    for stream in torch.cuda.Stream(), torch.cuda.Stream(priority=-1), external:
        assert read_late_on(stream, lambda: filled(nbytes, 1)) == {1}


@with_both_allocators
def test_a_freed_block_is_active_until_its_streams_are_done():
    side, tensor = torch.cuda.Stream(), empty(4 * MIB)
    with torch.cuda.stream(side):
        keep_busy()
        tensor.zero_()
    tensor.record_stream(side)
    del tensor
    stats = torch.cuda.memory_stats()
    torch.cuda.empty_cache()
    after = torch.cuda.memory_stats()["active_bytes.all.current"]
    return stats["allocated_bytes.all.current"], stats["active_bytes.all.current"], after


@pytest.mark.parametrize("external", [False, True])
@with_both_allocators
def test_a_loop_that_records_a_stream_does_not_grow(external):
    side = torch.cuda.Stream()
    if external:
        side = torch.cuda.ExternalStream(int(witness.new_bare_stream()))
    for _ in range(50):
        tensor = empty(8 * MIB)
        with torch.cuda.stream(side):
            tensor.zero_()
        tensor.record_stream(side)
        del tensor
        side.synchronize()
    assert torch.cuda.memory_reserved() <= 20 * MIB


@in_fresh_process
def test_recording_a_stream_on_foreign_memory():
    pool, side = install().allocator, torch.cuda.Stream()
    empty(0).record_stream(side)
    torch.from_dlpack(vmmem.NaiveAllocator("cuda:0").empty(100)).record_stream(side)

    def array_of_the_same_pool():
        return torch.from_dlpack(pool.empty(MIB, "uint8").copyfrom(np.ones(MIB, np.uint8)))

    assert read_late_on(side, array_of_the_same_pool) == {1}


@with_both_allocators
def test_an_external_stream_may_end_before_its_tensors():
    source, handle = filled(4 * MIB, 1), witness.new_bare_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
        keep_busy()
        tensor = source.clone()
        addresses = {empty(MIB).data_ptr() for _ in range(10)}
    assert len(addresses) == 1
    witness.ok(witness.driver.cuStreamDestroy(handle))
    del tensor
    other = filled(4 * MIB, 2)
    torch.cuda.synchronize()
    assert values(other) == {2}
    del source, other
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@with_both_allocators
def test_one_stream_under_two_names():
    side, source = torch.cuda.Stream(), filled(4 * MIB, 1)
    alias = torch.cuda.ExternalStream(side.cuda_stream)
    for stream in (side, alias) * 10:
        with torch.cuda.stream(stream):
            copy = source.clone()
        copy.record_stream(side)
        copy.record_stream(alias)
        del copy
    assert torch.cuda.memory_reserved() <= 40 * MIB
    del source
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@with_both_allocators
def test_a_tensor_may_be_freed_in_a_host_function():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensors = [empty(100).zero_(), empty(4 * MIB).zero_()]
    witness.launch_host_function(side.cuda_stream, tensors.clear)
    side.synchronize()
    assert not tensors
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.fixture
def _two_devices():
    if vmmem.cuda_device_count() < 2:
        pytest.skip("needs two devices")


def copy_between_devices():
    first = filled(4 * MIB, 7, "cuda:0")
    second = first.to("cuda:1")
    assert values(second) == values(second.to("cuda:0")) == {7}
    strided = first[::2].to("cuda:1")
    if COMPUTES_VALUES:
        assert values(strided) == {7}
    if torch.cuda.can_device_access_peer(0, 1):
        # PyTorch has enabled peer access by now, and its kernels count on that.
        with witness.context(0):
            witness.ok(witness.driver.cuMemsetD8Async(second.data_ptr(), 0, MIB, 0))
        torch.cuda.synchronize(0)
        assert values(second[:MIB]) == {0}
    check_accounts()
    return [torch.cuda.memory_stats(device)["requested_bytes.all.current"] for device in (0, 1)]


@pytest.mark.usefixtures("_two_devices")
@with_both_allocators
def test_copies_between_devices():
    return copy_between_devices()


@pytest.mark.sim
@with_both_allocators(env={"CUDA_SIM_NO_PEER": 0b11})
def test_copies_between_devices_that_are_not_peers():
    assert not torch.cuda.can_device_access_peer(0, 1)
    return copy_between_devices()


@pytest.mark.usefixtures("_two_devices")
@with_both_allocators
def test_recording_a_stream_of_another_device():
    filled(100, 0, "cuda:1").to("cuda:0").to("cuda:1")  # enables peer access
    with torch.cuda.device(1):
        assert read_late_on(torch.cuda.Stream(), lambda: filled(4 * MIB, 1, "cuda:0")) == {1}


@with_both_allocators
def test_a_training_loop():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1)
    model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(32, 64).cuda()
    optimizer, losses = torch.optim.Adam(model.parameters()), []

    def step():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    for _ in range(3):
        step()
    if COMPUTES_VALUES:
        assert losses[-1] < losses[0]
        return losses
    with simulator.counting_calls() as calls:
        step()
    assert not [name for name in calls if name.startswith(("cuMemMap", "cuMemAlloc"))]
    return dict(calls), torch.cuda.memory_stats()["requested_bytes.all.peak"]
