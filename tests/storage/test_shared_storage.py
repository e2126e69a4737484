"""Storage.shared. The cases that start processes are in sharing_cases.py."""

import copy
import gc
import os
import pickle
import resource
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from shared_holdings import descriptors, holdings, message, sent_and_received
from support import MIB, ROOT, TESTS, run, run_python, wait_until

import vmmem
from vmmem.storage.sharing import memory

CUDA = pytest.param("cuda:0", marks=pytest.mark.cuda)
# On a GPU, a shared storage's descriptor cannot be told from the driver's others.
COUNTABLE = "cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, pytest.mark.sim])


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = holdings()
    yield

    def is_as_before():
        return holdings() == before or (gc.collect() and False)

    wait_until(is_as_before)


def run_case(case, method, device):
    script, search_path = TESTS / "storage/sharing_cases.py", {"PYTHONPATH": str(TESTS)}
    assert run(sys.executable, script, case, method, device, env=search_path).stderr == ""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_every_way_of_passing_it(method, device):
    run_case("every_way", method, device)


def test_the_example():
    assert run(sys.executable, ROOT / "examples/shared_weights.py").stdout == "[1. 2. 3.]\n"


def test_a_sender_that_is_stopped_or_killed_and_a_reader_out_of_descriptors():
    run_case("trouble", "fork", "cpu")


def test_unread_messages_leave_nothing_behind():
    run_case("nothing_is_left", "fork", "cpu")


@pytest.mark.cuda
def test_a_child_forked_after_cuda_was_used_gets_an_error():
    run_case("forked_after_cuda", "fork", "cuda:0")


@pytest.mark.parametrize("nbytes", [0, 1, 2 * MIB + 3])
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_it_starts_as_zeros_and_belongs_to_no_allocator(device, nbytes):
    storage = vmmem.Storage.shared(nbytes, device)
    assert (storage.nbytes, str(storage.device), storage.allocator) == (nbytes, device, None)
    assert storage.data_ptr % 4096 == 0
    assert repr(storage).endswith(", shared)")
    assert not storage.alloc_ndarray(0, nbytes, "uint8").numpy().any()
    assert sent_and_received(storage) is storage


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_views_keep_their_layout(device):
    storage = vmmem.Storage.shared(1024, device)
    views = [
        storage.alloc_ndarray(64, (2, 3), "float16x4"),
        storage.alloc_ndarray(8, (), "float64"),
        storage.alloc_ndarray(1024, (0, 5), "bfloat16"),
        storage.alloc_ndarray(3, (3, 5), "int4"),
        storage.alloc_ndarray(512, (4, 2, 3), "int16", strides=(-8, 0, 2)),
        storage.alloc_ndarray(0, (4, 4), "int8")[::-1, 4:],
        storage.alloc_ndarray(0, (4, 4), "int4")[1:3],
    ]
    for view, received in zip(views, sent_and_received(views), strict=True):
        assert received.storage is storage
        assert repr(received) == repr(view)
        assert received.strides == view.strides


def test_only_multiprocessing_shares_and_only_what_is_shared():
    storage = vmmem.Storage.shared(32)
    array, plain = storage.alloc_ndarray(0, 4, "int64"), vmmem.zeros(4, "int64")
    assert pickle.dumps(array) == pickle.dumps(plain)
    ways = copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))
    copies = [way(array).storage for way in ways] + [way(storage) for way in ways]

    borrowed = vmmem.from_dlpack(np.asarray(array))
    copies += [sent_and_received(borrowed).storage, sent_and_received(borrowed.storage)]
    copies += [pickle.loads(ForkingPickler.dumps(plain, protocol)).storage for protocol in (2, 5)]
    np.asarray(array)[:] = np.asarray(plain)[:] = 7
    for copied in copies:
        assert copied.allocator is not None
        assert not copied.alloc_ndarray(0, 4, "int64").numpy().any()
    first, second = sent_and_received([plain, plain])
    assert first is second


@pytest.mark.parametrize("device", COUNTABLE)
def test_a_message_or_an_export_keeps_the_memory(device):
    before = np.array(holdings())
    array = vmmem.Storage.shared(8, device).alloc_ndarray(0, 1, "int64").copyfrom([5])
    written, address, storage = message(array), array.data_ptr, weakref.ref(array.storage)
    capsule = array.__dlpack__()
    del array
    assert pickle.loads(written).numpy() == 5

    wait_until(lambda: storage() is None or (gc.collect() and False))
    again = pickle.loads(written)
    assert (again.data_ptr, sent_and_received(again).storage) == (address, again.storage)
    assert (holdings() - before).tolist() == [1, 1]
    del capsule


def test_the_thread_and_its_socket_end_when_every_message_is_read(monkeypatch):
    def has_thread():
        return any(thread.name == "vmmem-lender" for thread in threading.enumerate())

    storage = vmmem.Storage.shared(1)
    monkeypatch.setattr("vmmem.storage.sharing.lender._IDLE_SECONDS", 0)
    wait_until(lambda: not has_thread())
    before, written = len(os.listdir("/proc/self/fd")), message(storage)
    assert has_thread()
    pickle.loads(written)
    # Each of these may find the thread just as it ends.
    for _ in range(100):
        assert pickle.loads(message(storage)) is storage
    wait_until(lambda: not has_thread())
    assert len(os.listdir("/proc/self/fd")) <= before


def test_threads_that_receive_it_at_once_get_one_storage():
    original = vmmem.Storage.shared(8)
    shared, barrier = memory.memory_of(original), threading.Barrier(4)
    unknown = shared.identity._replace(key=b"as if from another process")

    def receive(_):
        barrier.wait()
        return memory.open_descriptor(unknown, shared.descriptor)

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(receive, range(4)))) == 1


def test_no_holder_can_change_its_size():
    before = descriptors()
    storage = vmmem.Storage.shared(MIB)
    (descriptor,) = set(descriptors()) - set(before)
    for size in 0, 2 * storage.nbytes:
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, size)
    assert os.fstat(descriptor).st_blocks * 512 == MIB


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("nbytes", [2**50, 2**63 - 1])
def test_a_size_that_cannot_fit_is_refused(device, nbytes):
    with pytest.raises(vmmem.OutOfMemoryError, match=f"on {device}.*requested {nbytes} bytes"):
        vmmem.Storage.shared(nbytes, device)


@pytest.mark.parametrize(
    ("nbytes", "device", "error", "text"),
    [
        (-1, "cpu", vmmem.InvalidValueError, "nbytes"),
        (1.0, "cpu", vmmem.InvalidTypeError, "nbytes"),
        (1, None, vmmem.InvalidTypeError, "device"),
        (1, "pinned", vmmem.InvalidValueError, "CPU or of a CUDA device"),
        (1, "12:0", vmmem.InvalidValueError, "CPU or of a CUDA device"),
        (1, "cuda:63", vmmem.DeviceError, "no device cuda:63"),
    ],
)
def test_bad_arguments(nbytes, device, error, text):
    with pytest.raises(error, match=text):
        vmmem.Storage.shared(nbytes, device)


def test_running_out_of_descriptors():
    vmmem.Storage.shared(1)
    limits, storages = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 5, limits[1]))
    try:
        with pytest.raises(vmmem.DeviceError, match="ulimit -n"):
            storages.extend(vmmem.Storage.shared(1) for _ in range(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert storages


@pytest.mark.parametrize("device", COUNTABLE)
def test_ctrl_c_leaks_nothing(device, monkeypatch, no_gc):
    monkeypatch.syspath_prepend(TESTS / "allocators")
    from test_interrupts import interrupt_everywhere

    made = [vmmem.Storage.shared(1, device)]
    before = holdings()
    for _ in interrupt_everywhere(lambda: made.append(vmmem.Storage.shared(1, device))):
        del made[1:]
        assert holdings() == before


def test_a_new_process_imports_no_multiprocessing_and_prints_into_no_storage():
    program = """
        assert "multiprocessing" not in sys.modules
        os.close(1)
        array = vmmem.Storage.shared(8).alloc_ndarray(0, 8, "uint8")
        with contextlib.suppress(OSError):
            os.write(1, b"oops")
        assert not array.numpy().any()
        os._exit(0)
    """
    run_python(program)
