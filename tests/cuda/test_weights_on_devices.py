"""Loading weights to CUDA and to pinned memory."""

import itertools
import os

import pytest
import simulator
from allocators.test_interrupts import interrupt_everywhere
from support import KIB, MIB, filled
from weight_files import assert_loaded, descriptors_in, random_tensor, save, save_sharded
from witness import peek

import vmmem
from vmmem import load_safetensors
from vmmem.weights import uploading

TENSORS = {
    "byte": random_tensor("U8", [], 1),
    "long": random_tensor("F32", [3, 300], 3600),
    "empty": ("F16", (0, 2), b""),
    "exact": random_tensor("BF16", [128], 256),
    "packed": random_tensor("F4", [6], 3),
}
OFFSETS, TOTAL = [0, 256, 4096, 4096, 4352], 4608


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model", TENSORS)


@pytest.fixture
def staging(monkeypatch):
    """The allocator of the pinned buffers, which are made small enough to be used many times."""
    monkeypatch.setattr(uploading, "BUFFER_BYTES", KIB)
    with vmmem.use_allocator(vmmem.NaiveAllocator("pinned")) as allocator:
        yield allocator


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", "pinned"])
def test_tensors_are_aligned_in_one_storage(request, path, staging, device, sharded):
    if device == "cuda:1":
        request.getfixturevalue("two_devices")
    pool = vmmem.PooledAllocator(device)
    filled(pool, TOTAL, 255, alignment=256)  # and dropped, so that the padding starts dirty
    with vmmem.use_allocator(pool):
        loaded = load_safetensors(save_sharded(path.parent, TENSORS) if sharded else path, device)
    assert_loaded(loaded, TENSORS)
    (storage,) = {x.storage for x in loaded.values()}
    assert (storage.allocator, storage.data_ptr % 256, pool.stats().live_bytes) == (pool, 0, TOTAL)
    assert [x.offset for x in loaded.values()] == OFFSETS
    padded = b"".join(data + bytes(-len(data) % 256) for _, _, data in TENSORS.values())
    assert storage.alloc_ndarray(0, TOTAL, "uint8").numpy().tobytes() == padded


def test_any_stream_can_use_the_weights_at_once(path, staging, gpu_allocator):
    loaded = load_safetensors(path, gpu_allocator.device, allocator=gpu_allocator)
    last = loaded["packed"].view(3, "uint8")
    assert peek(last, vmmem.Stream(gpu_allocator.device)).tobytes() == TENSORS["packed"][2]


def test_pinned_memory_is_bounded(tmp_path, gpu_pool):
    tensors = {"large": random_tensor("U8", [17 * MIB], 17 * MIB)}
    with vmmem.use_allocator(vmmem.NaiveAllocator("pinned", limit=16 * MIB)) as staging:
        loaded = load_safetensors(save(tmp_path / "model", tensors), "cuda", allocator=gpu_pool)
    assert_loaded(loaded, tensors)
    assert (staging.stats().peak_live_bytes, staging.stats().live_bytes) == (16 * MIB, 0)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
@pytest.mark.parametrize("tensors", [{}, {"empty": TENSORS["empty"]}], ids=["none", "empty"])
def test_a_model_with_no_bytes(tmp_path, device, tensors):
    assert_loaded(load_safetensors(save(tmp_path / "model", tensors), device), tensors)


def test_short_reads_are_continued(path, staging, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, parts, at: preadv(fd, [parts[0][:100]], at))
    assert_loaded(load_safetensors(path, "cuda"), TENSORS)


@pytest.mark.sim
def test_the_file_is_read_while_a_copy_is_queued(tmp_path, staging, gpu_pool, monkeypatch):
    """The simulated driver runs a copy only when something waits for it."""
    path = save(tmp_path / "model", {"w": random_tensor("U8", [5 * KIB], 5 * KIB)})
    preadv, finished_copies = os.preadv, []

    def read_and_count(*arguments):
        finished_copies.append(waits_so_far() - before)
        return preadv(*arguments)

    def waits_so_far():
        return simulator.library().cuSimHostWaits(True)

    before = waits_so_far()
    monkeypatch.setattr(os, "preadv", read_and_count)
    load_safetensors(path, "cuda", allocator=gpu_pool)
    assert finished_copies == [0, 0, 1, 2, 3]


@pytest.mark.sim
def test_small_tensors_share_a_copy_and_the_weights_keep_no_stream(path, gpu_pool):
    with vmmem.use_allocator(vmmem.NaiveAllocator("pinned")) as staging:
        streams = simulator.live()["streams"]
        with simulator.counting_calls() as calls:
            loaded = load_safetensors(path, "cuda", allocator=gpu_pool)
    staging.release()
    assert sum(count for name, count in calls.items() if "Memcpy" in name) == 1
    assert simulator.live()["streams"] == streams
    assert loaded["long"].stream is None


def assert_nothing_is_held(path, *allocators):
    for allocator in allocators:
        assert allocator.stats().live_blocks == 0
        allocator.release()
        assert allocator.used_memory == 0
    assert descriptors_in(path.parent) == 0


@pytest.mark.parametrize("short_of", ["device", "staging"])
def test_a_refusal_frees_everything(path, staging, short_of):
    device = vmmem.NaiveAllocator("cuda")
    (device if short_of == "device" else staging).limit = KIB
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        load_safetensors(path, "cuda", allocator=device)
    assert caught.value.__traceback__
    assert_nothing_is_held(path, device, staging)


def test_a_file_that_shrinks_while_copies_are_queued(path, staging, gpu_pool, monkeypatch):
    preadv, cut = os.preadv, path.stat().st_size - 1000

    def shrink_and_read(*arguments):
        os.truncate(path, cut)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", shrink_and_read)
    with pytest.raises(vmmem.InvalidValueError, match="tensor 'long': the file shrank"):
        load_safetensors(path, "cuda", allocator=gpu_pool)
    assert_nothing_is_held(path, gpu_pool, staging)


@pytest.mark.sim
def test_each_driver_call_may_fail(path, staging, gpu_pool):
    load_safetensors(path, "cuda", allocator=gpu_pool)
    assert_nothing_is_held(path, gpu_pool, staging)
    before, failures = simulator.live(), 0
    for nth in itertools.count(1):
        with simulator.failing(nth=nth) as happened:
            try:
                loaded = load_safetensors(path, "cuda", allocator=gpu_pool)
            except (vmmem.DeviceError, vmmem.OutOfMemoryError):
                loaded, failures = None, failures + 1
        if loaded is not None:
            assert_loaded(loaded, TENSORS)
        del loaded
        assert_nothing_is_held(path, gpu_pool, staging)
        assert simulator.live() == before, nth
        if happened == [False]:
            break
    assert failures > 10


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_leaks_no_block(tmp_path, staging, gpu_pool, streams, monkeypatch):
    # A dying Stream runs a weak reference's callback, in which Python ignores an interrupt.
    lasting = itertools.cycle(streams)
    monkeypatch.setattr(uploading, "Stream", lambda device: next(lasting))
    path = save(tmp_path / "model", {"w": random_tensor("U8", [KIB + 1], KIB + 1)})
    load_safetensors(path, "cuda", allocator=gpu_pool)  # so that no import is interrupted
    for _ in interrupt_everywhere(lambda: load_safetensors(path, "cuda", allocator=gpu_pool)):
        assert gpu_pool.stats().live_blocks == staging.stats().live_blocks == 0
    assert_nothing_is_held(path, gpu_pool, staging)
