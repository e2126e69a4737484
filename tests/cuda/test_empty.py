"""The extension's own path for new arrays on a device."""

import sys
import threading
import weakref

import pytest
import simulator

import vmmem
from vmmem.native.binding import ZERO, call_for_pointer, lib


def python_calls_made_by(function):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("named", [False, True])
def test_the_usual_calls_run_no_python_code(gpu_pool, named):
    stream, device = vmmem.Stream() if named else None, vmmem.cuda()

    def allocate_and_drop():
        for make in vmmem.empty, vmmem.zeros:
            for spelling in "cuda", "cuda:0", device, "pinned":
                make((2, 3), "int8", spelling, stream=stream)
            make(4, allocator=gpu_pool, stream=stream)
        gpu_pool.empty(4, "int8", alignment=512, zero=True, stream=stream)

    allocate_and_drop()
    assert python_calls_made_by(allocate_and_drop) == []
    before = gpu_pool.stats().allocs
    with vmmem.use_allocator(gpu_pool):
        assert python_calls_made_by(allocate_and_drop) == []
    assert gpu_pool.stats().allocs == before + 9


@pytest.mark.sim
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_an_array_costs_the_driver_calls_of_a_block_from_c(gpu_pool, named, zero):
    stream = vmmem.Stream() if named else None
    request = gpu_pool.handle, 64, 64, ZERO * zero, stream and stream.handle
    for _ in "cold", "warm":
        with simulator.counting_calls() as from_c:
            lib.vmmem_free(gpu_pool.handle, call_for_pointer(lib.vmmem_alloc, *request))
        with simulator.counting_calls() as from_python:
            gpu_pool.empty(16, zero=zero, stream=stream)
    assert from_python == from_c


@pytest.mark.parametrize("device", ["cuda:0", "pinned"])
@pytest.mark.parametrize("holder", ["array", "view", "storage", "export"])
def test_an_array_keeps_its_stream_alive(device, holder):
    stream = vmmem.Stream()
    alive, held = weakref.ref(stream), vmmem.empty(4, device=device, stream=stream)
    del stream
    if holder in ("view", "storage"):
        held = held.view(2) if holder == "view" else held.storage
        assert held.stream is alive()
    elif holder == "export":
        held = held.__dlpack__()
    assert alive() is not None
    del held
    assert alive() is None


def test_a_subclass_of_stream_may_name_another_handle(gpu_pool, streams):
    class Alias(vmmem.Stream):
        def __cuda_stream__(self):
            return streams[0].__cuda_stream__()

    assert gpu_pool.empty(4, stream=Alias()).in_same_stream(streams[0])


def test_streams_that_do_not_suit(gpu_pool, pool, streams, two_devices):
    with pytest.raises(ValueError, match="of device cuda:1, not cuda:0"):
        gpu_pool.empty(4, stream=vmmem.Stream(1))
    with pytest.raises(ValueError, match="no streams"):
        pool.empty(4, stream=streams[0])
    with pytest.raises(ValueError, match="never initialised"):
        gpu_pool.empty(4, stream=vmmem.Stream.__new__(vmmem.Stream))
    with pytest.raises(ValueError, match="already initialised"):
        streams[0].__init__(1)
    assert (gpu_pool.stats().allocs, streams[0].device) == (0, vmmem.cuda(0))


def test_threads_that_ask_for_the_storage_together_get_the_same_one(gpu_pool, streams):
    arrays = [gpu_pool.empty(4, stream=streams[0]) for _ in range(2000)]
    seen, barrier = [], threading.Barrier(4)

    def ask():
        barrier.wait()
        seen.append([array.storage for array in arrays])

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [seen[0]] * 4
    assert gpu_pool.stats().live_blocks == 2000
    seen.clear()
    arrays.clear()
    assert gpu_pool.stats().live_blocks == 0
