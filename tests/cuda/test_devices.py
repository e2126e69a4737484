"""The driver, contexts, device memory and failures."""

import gc
import threading

import numpy as np
import pytest
import simulator
import witness
from model_traces import MODEL_TRACES, trace_name
from support import GIB, MIB, filled, holds, run_python

import vmmem


def test_device_count_and_memory():
    with witness.context():
        assert vmmem.cuda_device_count() == witness.ok(witness.driver.cuDeviceGetCount())
        total = witness.ok(witness.driver.cuMemGetInfo())[1]
    before = vmmem.cuda_memory_info("cuda:0")
    kept = vmmem.NaiveAllocator("cuda").empty(256 * MIB, "uint8")
    assert before.total == total
    assert vmmem.cuda_memory_info().free <= before.free - kept.nbytes // 2


def test_a_wrong_device_id():
    missing = vmmem.cuda(vmmem.cuda_device_count())
    for call in (
        vmmem.Stream,
        vmmem.cuda_memory_info,
        lambda device: vmmem.empty(1, device=device),
    ):
        with pytest.raises(vmmem.DeviceError, match=f"no device {missing}"):
            call(missing)
    with pytest.raises(ValueError, match="CUDA device, got cpu"):
        vmmem.Stream("cpu")


@pytest.mark.sim
@pytest.mark.parametrize("case", ["no device", "no driver"])
def test_without_cuda_the_cpu_still_works(case, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("hides any real driver")
    env = {"CUDA_SIM_DEVICES": "0"} if case == "no device" else {"LD_LIBRARY_PATH": str(tmp_path)}
    message = "NO_DEVICE" if case == "no device" else "no NVIDIA driver"
    code = f"""
        import pytest
        assert vmmem.cuda_device_count() == 0
        for device in ("cuda", "pinned"):
            with pytest.raises(vmmem.DeviceError, match="{message}"):
                vmmem.zeros(1, device=device)
        assert vmmem.zeros(1).numpy() == 0
    """
    run_python(code, env)


def test_the_caller_s_context_is_left_alone(two_devices):
    def use_device_0():
        stream = vmmem.Stream(0)
        x = vmmem.zeros(MIB, device="cuda:0", stream=stream)
        x.copyto("pinned", stream=stream).numpy()
        with pytest.raises(MemoryError):
            vmmem.PooledAllocator("cuda:0", limit=2 * MIB).alloc(2 * MIB + 1)
        return x

    with witness.context(1) as other:
        arrays = [use_device_0()]
        assert witness.current_context() == int(other)

    def free_on_a_foreign_thread():
        arrays.clear()
        vmmem.MemoryManager().clear()
        arrays.append(witness.current_context())

    thread = threading.Thread(target=free_on_a_foreign_thread)
    thread.start()
    thread.join()
    assert arrays == [0]


def test_the_host_cannot_view_device_memory():
    x = vmmem.empty(4, device="cuda")
    for view in (memoryview, np.asarray):
        with pytest.raises(BufferError, match="not in host memory"):
            view(x)


def test_pages_are_remapped_at_the_limit_and_by_compact(gpu_pool):
    gpu_pool.limit = 64 * MIB
    kept = [filled(gpu_pool, 4 * MIB, 9) for _ in range(16)][1::2]
    large = filled(gpu_pool, 20 * MIB, 3)
    assert (gpu_pool.stats().page_moves, gpu_pool.used_memory) == (10, 64 * MIB)
    assert gpu_pool.compact() == 12 * MIB
    moves = gpu_pool.stats().page_moves
    assert holds(filled(gpu_pool, 12 * MIB, 4), 4)
    assert gpu_pool.stats().page_moves == moves
    assert holds(large, 3)
    assert all(holds(array, 9) for array in kept)


@pytest.mark.sim
@pytest.mark.parametrize("granularity", [65536, 2 * MIB, 4 * MIB])
def test_a_full_device_is_used_to_the_last_page(granularity):
    code = """
        import pytest, witness
        pool, stream = vmmem.PooledAllocator("cuda"), vmmem.Stream()
        arrays = [pool.empty(4 * MIB, "uint8", stream=stream) for _ in range(16)]
        for array in arrays:
            witness.queue_fill(array, 9, stream)
        del arrays[::2]
        large = filled(pool, 32 * MIB, 3)
        assert pool.stats().page_moves > 0
        with pytest.raises(vmmem.OutOfMemoryError, match="cuda:0"):
            pool.alloc(1)
        assert holds(large, 3) and all((array.numpy() == 9).all() for array in arrays)
        del large
        vmmem.NaiveAllocator("cuda").empty(30 * MIB, "uint8")  # takes the pool's idle pages
        pool.check()
    """
    run_python(code, {"CUDA_SIM_MEMORY": str(64 * MIB), "CUDA_SIM_GRANULARITY": str(granularity)})


REPLAY = """
import simulator, witness
from vmmem import tracing
trace = tracing.load("{path}")
live = trace.peak_live_bytes
os.environ["CUDA_SIM_MEMORY"] = str({memory})
pool, stream = vmmem.PooledAllocator("cuda"), vmmem.Stream()
def allocate(size, alignment):
    array = pool.empty(size, "uint8", stream=stream)
    if size > MIB:
        witness.queue_fill(array.view(1, offset=size - 1), 1, stream)
    return array
def replay(allocate=allocate):
    tracing.play(trace, allocate, lambda array: None)
"""


@pytest.mark.sim
@pytest.mark.parametrize("path", MODEL_TRACES, ids=trace_name)
def test_a_model_fits_a_device_little_larger_than_its_peak(path):
    setup = REPLAY.format(path=path, memory="int(1.1 * live) + 16 * MIB")
    run_python(setup + "replay(); pool.check()")


@pytest.mark.sim
@pytest.mark.parametrize("path", MODEL_TRACES, ids=trace_name)
def test_with_room_to_spare_a_second_pass_leaves_the_driver_alone(path):
    checks = """
plain = lambda size, alignment: pool.empty(size, "uint8", stream=stream)
for stream in (stream, None):
    witness.synchronize()
    replay(plain)
    with simulator.counting_calls() as calls:
        replay(plain)
    assert set(calls) == ({"cuStreamIsCapturing"} if stream else set()), calls
assert pool.stats().peak_reserved_bytes <= 1.35 * live + 8 * MIB
"""
    run_python(REPLAY.format(path=path, memory="16 * GIB") + checks)


@pytest.mark.sim
def test_a_full_device_costs_no_more_waits_than_a_limit():
    path = next(path for path in MODEL_TRACES if trace_name(path) == "resnet50-dynamic")
    count = """
replay()
with simulator.counting_waits() as waits:
    replay()
print(waits["waits"])
"""
    size = "int(1.12 * live)"
    full = run_python(REPLAY.format(path=path, memory=size) + count)
    limited = run_python(REPLAY.format(path=path, memory="GIB") + f"pool.limit = {size}" + count)
    assert int(full) <= int(limited) < 40


@pytest.mark.sim
def test_a_request_that_cannot_fit_is_refused_at_once(gpu_pool):
    vmmem.MemoryManager().clear()
    kept = vmmem.NaiveAllocator("cuda").empty(vmmem.cuda_memory_info().free - GIB, "uint8")
    with simulator.counting_calls() as calls, pytest.raises(MemoryError, match="system refused"):
        gpu_pool.alloc(GIB + 2 * MIB)
    assert calls["cuMemCreate"] == 0
    assert gpu_pool.empty(GIB, "uint8").data_ptr != kept.data_ptr


@pytest.mark.sim
def test_an_integrated_device_s_free_memory_is_not_believed():
    code = """
        import simulator
        with simulator.counting_calls() as calls:
            vmmem.empty(MIB, device="cuda")
        assert calls["cuMemCreate"] and not calls["cuMemGetInfo"]
    """
    run_python(code, {"CUDA_SIM_INTEGRATED": "1"})


@pytest.mark.sim
@pytest.mark.parametrize(
    ("setting", "value", "source"),
    [
        ("VMM_REFUSED", 1, "allocations"),
        ("VMM_REFUSED", 2, "allocations"),
        ("RDMA_ERROR", 101, "handles"),
        ("RDMA_ERROR", 801, "handles"),
    ],
)
def test_a_device_that_reports_more_than_it_supports(setting, value, source):
    """pytorch/pytorch 192330"""
    code = f"""
        import simulator
        x = filled(vmmem.PooledAllocator("cuda"), 2 * MIB, 5)
        assert holds(x, 5) and simulator.live()["{source}"] == 1
    """
    run_python(code, {f"CUDA_SIM_{setting}": str(value)})


def touch_every_driver_call():
    first, second = vmmem.Stream(), vmmem.Stream()
    pool = vmmem.PooledAllocator("cuda:0", limit=8 * MIB)
    kept = [pool.empty(2 * MIB, "uint8", stream=first) for _ in range(4)][1::2]
    moved = pool.empty(4 * MIB, "uint8", zero=True, stream=second).view(100)
    pinned = vmmem.array(np.arange(100), "uint8", allocator=vmmem.PooledAllocator("pinned"))
    kept[0].view(100).copyfrom(pinned, stream=second)
    peer = vmmem.NaiveAllocator("cuda:1").empty(100, "uint8").copyfrom(kept[0].view(100))
    segment = vmmem.PooledAllocator("cuda:2").empty(100, "uint8").copyfrom(peer)
    assert segment.numpy().tolist() == list(range(100))
    assert not moved.numpy().any()
    del kept
    pool.compact()
    pool.release(first)
    pool.check()


@pytest.mark.sim
@pytest.mark.parametrize("result", [simulator.UNKNOWN, simulator.OUT_OF_MEMORY])
def test_a_failure_of_any_driver_call_is_clean(result):
    touch_every_driver_call()
    gc.collect()
    vmmem.MemoryManager().clear()
    before, refusals = simulator.live(), 0
    for nth in range(1, 10_000):
        with simulator.failing(nth=nth, result=result) as happened:
            try:
                touch_every_driver_call()
            except (vmmem.DeviceError, vmmem.OutOfMemoryError):
                refusals += 1
        vmmem.MemoryManager().clear()
        assert (simulator.live(), witness.current_context()) == (before, 0), f"call {nth}"
        if happened == [False]:
            break
    assert 100 < refusals < nth


@pytest.mark.sim
def test_a_failed_query_does_not_pass_for_finished_work(gpu_pool, streams):
    x = gpu_pool.empty(MIB, stream=streams[0])
    x.record_stream(streams[1])
    witness.queue_fill(x, 1, streams[1])
    del x
    with simulator.failing("cuEventQuery", times=100, result=700):
        assert gpu_pool.stats().pending_bytes == 4 * MIB
        with pytest.raises(vmmem.DeviceError, match="ILLEGAL_ADDRESS"):
            gpu_pool.empty(MIB, stream=streams[0])


def test_a_forked_child_makes_no_driver_call():
    """vllm-project/speculators 889"""
    run_python("""
        import contextlib, pytest, simulator, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        stream = vmmem.Stream()
        arrays = [vmmem.zeros(MIB, device=device, stream=stream) for device in ("cuda", "pinned")]
        arrays.append(vmmem.NaiveAllocator("cuda").empty(8))
        vmmem.empty(8, device="pinned")
        if os.fork() == 0:
            counting = contextlib.nullcontext if simulator.ON_GPU else simulator.counting_calls
            with counting() as calls:
                del arrays, stream
                for device in ("cuda", "pinned"):
                    with pytest.raises(vmmem.DeviceError, match="forked"):
                        vmmem.empty(8, device=device)
                vmmem.MemoryManager().clear()
            assert not calls and vmmem.zeros(4).numpy().sum() == 0
            sys.exit()
        assert os.wait()[1] == 0 and not arrays[0].numpy().any()
    """)


def test_exit_with_live_arrays_and_queued_work():
    run_python("""
        stream = vmmem.Stream()
        source = vmmem.zeros(MIB, device="pinned")
        kept = [source.copyto("cuda", stream=stream)]
        kept.append(vmmem.NaiveAllocator("cuda").empty(8, zero=True, stream=stream))
        kept += [kept, kept[0].__dlpack__(stream=stream.handle)]
        source.copyto("cuda", stream=vmmem.Stream())
    """)
