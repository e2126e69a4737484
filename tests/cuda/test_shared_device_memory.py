"""What Storage.shared must do on a device, beyond what it does on the CPU."""

import _thread
import os
import signal
import time

import pytest
import simulator
import witness
from shared_holdings import sent_and_received
from support import MIB, run_python

import vmmem
from vmmem.storage.sharing import memory
from vmmem.streams import StreamRef


def shared_array(device="cuda:0"):
    return vmmem.Storage.shared(8, device).alloc_ndarray(0, 8, "uint8")


def as_another_process_sees_it(array):
    """A second mapping, which knows nothing of the first one's streams."""
    shared = memory.memory_of(array.storage)
    identity = shared.identity._replace(key=os.urandom(16))
    return memory.open_descriptor(identity, shared.descriptor).alloc_ndarray(0, 8, "uint8")


def busy_on(*streams):
    array = shared_array()
    for stream in streams:
        witness.queue_fill(array, 7, stream)
        if stream:  # The legacy stream needs no recording.
            array.record_stream(stream)
    return array


def test_sending_waits_for_queued_work(streams):
    array = busy_on(streams[0])
    elsewhere = as_another_process_sees_it(array)
    sent_and_received(array)
    assert witness.peek(elsewhere, streams[1]).tolist() == [7] * 8


def test_dropping_waits_for_queued_work(streams):
    for stream in streams[0], None:
        array = busy_on(stream)
        elsewhere = as_another_process_sees_it(array)
        del array
        assert witness.peek(elsewhere, streams[1]).tolist() == [7] * 8


@pytest.mark.sim
def test_a_wait_that_fails_or_is_interrupted_is_made_again(streams, monkeypatch):
    before = simulator.live()
    array = busy_on(*streams)
    with simulator.failing("cuStreamSynchronize", nth=2) as happened:
        del array
    assert (happened, simulator.live()) == ([True], before)

    def interrupted(stream):
        monkeypatch.undo()
        _thread.interrupt_main()

    def drop():
        arrays.clear()
        for _ in range(100):  # Python looks for signals between these.
            time.sleep(0.01)

    arrays = [busy_on(*streams)]
    monkeypatch.setattr(StreamRef, "synchronize", interrupted)
    # A job in the background starts with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            drop()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert simulator.live() == before


@pytest.mark.sim
def test_it_may_be_dropped_in_a_host_function(streams):
    before, arrays = simulator.live(), [busy_on(streams[1])]
    witness.launch_host_function(streams[0], arrays.clear)
    streams[0].synchronize()
    assert not arrays
    shared_array()
    assert simulator.live() == before


def test_a_capture_survives_and_its_graph_keeps_what_was_dropped_in_it(streams):
    stream = streams[0]
    array, result = busy_on(stream), vmmem.zeros(8, "uint8", "cuda:0")
    stream.synchronize()
    with witness.capturing(stream) as graph:
        unrelated = sent_and_received(as_another_process_sees_it(shared_array()))
        del unrelated
        witness.queue_copy(result, array, stream)
        with pytest.raises(vmmem.DeviceError, match="during a stream capture"):
            sent_and_received(array)
        del array
    graph.launch(stream)
    assert witness.peek(result, stream).tolist() == [7] * 8
    graph.destroy()


def test_peers_have_access(two_devices):
    if not witness.can_be_peers(1, 0):
        pytest.skip("needs devices that can be peers")
    program = """
        import witness
        array = vmmem.Storage.shared(8, "cuda:0").alloc_ndarray(0, 8, "uint8").copyfrom([7] * 8)
        vmmem.cuda_enable_peer_access(0, 1)
        later = vmmem.Storage.shared(8, "cuda:0").alloc_ndarray(0, 8, "uint8")
        print(witness.read_by_kernel(array, 1)[7], witness.read_by_kernel(later, 1)[7])
    """
    assert run_python(program) == "7 0\n"


@pytest.mark.sim
def test_a_process_that_numbers_its_devices_differently():
    first, second = shared_array("cuda:0"), shared_array("cuda:1").copyfrom([7] * 8)
    with simulator.settings(hidden_devices=1):
        received = as_another_process_sees_it(second)
        with pytest.raises(vmmem.DeviceError, match="CUDA_VISIBLE_DEVICES"):
            as_another_process_sees_it(first)
    assert (received.device, received.numpy().tolist()) == (vmmem.cuda(0), [7] * 8)


@pytest.mark.sim
def test_a_device_that_cannot_share_says_why():
    with pytest.raises(vmmem.DeviceError, match=r"cuda:2 cannot share .* lacks the virtual memory"):
        shared_array("cuda:2")
    with simulator.settings(no_export=1), pytest.raises(vmmem.DeviceError, match="cannot export"):
        shared_array()


@pytest.mark.sim
def test_a_pool_gives_up_idle_memory_to_make_room(gpu_pool):
    gpu_pool.empty(8 * MIB, "uint8")
    free, total = vmmem.cuda_memory_info(0)
    with simulator.settings(memory=total - free):
        storage = vmmem.Storage.shared(4 * MIB, "cuda:0")
        assert gpu_pool.stats().reserved_bytes == 0
        with pytest.raises(vmmem.OutOfMemoryError, match="cuMemCreate"):
            vmmem.Storage.shared(vmmem.cuda_memory_info(0).free + storage.nbytes, "cuda:0")
