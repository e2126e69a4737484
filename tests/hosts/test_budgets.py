"""use_allocator(allocator, hosts=True)."""

import asyncio
import contextvars
import gc
import importlib
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from host_models import numpy_model, onnx_session, relax_vm, square, torch_model
from support import MIB, ROOT, MallocBackend, command, process_bytes, run, run_python

import vmmem
from vmmem.integrations.numpy import install

peers = pytest.mark.peers
handler_name = np._core.multiarray.get_handler_name

MODELS = {
    "numpy": lambda: numpy_model,
    "torch": lambda: torch_model,
    "onnxruntime": onnx_session,
    "tvm": relax_vm,
}


def budget(allocator):
    return vmmem.use_allocator(allocator, hosts=True)


def new_pools(count):
    return [vmmem.PooledAllocator("cpu") for _ in range(count)]


def owner(array, allocators):
    return next((each for each in allocators if each.owns(array.ctypes.data)), None)


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.Context().run, function, *arguments).result()


@pytest.fixture(params=[pytest.param(h, marks=[] if h == "numpy" else peers) for h in MODELS])
def host(request):
    importlib.import_module(request.param)
    return request.param


@pytest.fixture
def model(host):
    """A session or a VM follows budgets if it was created inside one."""
    with budget(vmmem.PooledAllocator("cpu")):
        return MODELS[host]()


X = square(24)


def test_results_come_from_the_budget_and_outlive_it(model, allocator):
    plain = model(X)
    with budget(allocator) as given:
        bounded = model(X)
    assert given is allocator
    assert [owner(y, [allocator]) for y in (plain, bounded, model(X))] == [None, allocator, None]
    assert bounded.tobytes() == plain.tobytes()
    del bounded
    assert allocator.stats().live_blocks == 0


def test_a_budget_refuses_a_huge_request_and_serves_the_next(model, pool):
    huge, pool.limit = np.ones((1200, 1200), np.float32), 4 * MIB
    with budget(pool):
        with pytest.raises(Exception, match=r"out of memory|Unable to allocate") as raised:
            model(huge)
        assert owner(model(X), [pool])
    assert vmmem.is_out_of_memory(raised.value)
    assert pool.refusals == 1


def test_a_budget_comes_before_a_hook_whichever_began_first(host):
    hooked, bounded = pools = new_pools(2)
    options = {"all_sessions": True} if host == "onnxruntime" else {}
    with getattr(vmmem.integrations, host).install(hooked, **options):
        model = MODELS[host]()
        with budget(bounded):
            assert owner(model(X), pools) is bounded
        assert owner(model(X), pools) is hooked
    with budget(bounded):
        hook = getattr(vmmem.integrations, host).install(hooked, **options)
        assert owner(model(X), pools) is bounded
    with hook:
        assert owner(model(X), pools) is hooked


def test_the_innermost_block_with_hosts_decides(model):
    outer, inner, arrays_only = pools = new_pools(3)
    with budget(outer):
        with budget(inner):
            assert owner(model(X), pools) is inner
            with vmmem.use_allocator(arrays_only):
                assert owner(model(X), pools) is inner
                assert vmmem.empty(1).storage.allocator is arrays_only
        assert owner(model(X), pools) is outer
        assert vmmem.empty(1).storage.allocator is outer


def test_each_thread_has_its_own_budget(host):
    pools, together = new_pools(3), threading.Barrier(3, timeout=60)
    with budget(pools[0]):
        MODELS[host]()(X)  # compiles what the threads need

    def serve(pool):
        with budget(pool):
            model = MODELS[host]()
            together.wait()
            owners = {owner(model(X), pools) for _ in range(5)}
            together.wait()
        return owners

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(serve, pools)) == [{pool} for pool in pools]


def test_each_task_has_its_own_budget_and_takes_it_to_a_thread(model):
    pools, one_at_a_time = new_pools(2), asyncio.Lock()  # a VM is not thread-safe

    async def take_turns():
        owners = set()
        for _ in range(3):
            async with one_at_a_time:
                owners.add(owner(model(X), pools))
                owners.add(owner(await asyncio.to_thread(model, X), pools))
        return owners

    async def with_budget(pool):
        with budget(pool):
            return await take_turns()

    async def main():
        return await asyncio.gather(with_budget(pools[0]), take_turns(), with_budget(pools[1]))

    assert asyncio.run(main()) == [{pools[0]}, {None}, {pools[1]}]


def test_other_threads_are_not_bound_but_can_free(model, pool):
    with budget(pool):
        kept = [model(X)]
        assert not owner(in_a_new_thread(model, X), [pool])
        assert pool.stats().live_blocks
        in_a_new_thread(kept.clear)
        assert pool.stats().live_blocks == 0


def test_a_pool_for_each_request_goes_with_its_last_result(model):
    backend = MallocBackend()
    with budget(vmmem.PooledAllocator("cpu", backend=backend)):
        result = model(X)
    alive = weakref.ref(backend)
    del backend
    assert result.tobytes() == model(X).tobytes()
    assert alive().blocks
    del result
    gc.collect()
    assert alive() is None


def test_many_requests_leave_nothing_behind(no_gc):
    def serve(requests):
        for _ in range(requests):
            with budget(vmmem.PooledAllocator("cpu", limit="8MiB")):
                np.ones(100), np.ones(20_000)
        return len(gc.get_objects()), process_bytes("VmRSS"), process_bytes("VmSize")

    warm = serve(20)
    objects, resident, addresses = np.subtract(serve(200), warm)
    assert objects < 100
    assert resident < 4 * MIB
    assert addresses < 200 * MIB
    assert handler_name() == "default_allocator"


def test_a_task_that_outlives_the_block_goes_back_to_the_hook():
    hooked, bounded = pools = new_pools(2)
    with budget(bounded):
        without_hook = contextvars.copy_context()
        assert owner(without_hook.run(np.ones, 5), pools) is bounded
    assert owner(without_hook.run(np.ones, 5), pools) is None
    with install(hooked):
        with budget(bounded):
            with_hook = contextvars.copy_context()
        assert owner(with_hook.run(np.ones, 5), pools) is hooked


def test_blocks_may_end_in_any_order_and_in_another_context():
    def inside(pool):
        with budget(pool):
            yield

    pools = new_pools(3)
    blocks = [inside(pool) for pool in pools]
    for block in blocks:
        next(block)
    blocks[0].close()
    assert owner(np.ones(5), pools) is pools[2]
    in_a_new_thread(blocks[2].close)
    assert owner(np.ones(5), pools) is pools[1]
    blocks[1].close()
    assert owner(np.ones(5), pools) is None
    assert handler_name() == "default_allocator"


def test_a_resized_array_stays_with_its_allocator(allocator):
    earlier, allocator.limit = np.arange(10), 8 * MIB
    with budget(allocator):
        bounded = np.arange(10)
        earlier.resize(50_000, refcheck=False)
    bounded.resize(50_000, refcheck=False)
    with pytest.raises(MemoryError):
        bounded.resize(2 * MIB, refcheck=False)
    assert [owner(array, [allocator]) for array in (earlier, bounded)] == [None, allocator]
    assert earlier.sum() == bounded.sum() == 45


def test_a_budget_may_take_its_memory_from_another_allocator(allocator):
    blocks = {}

    class Borrower:
        def alloc(self, device, nbytes, alignment, stream):
            storage = allocator.storage(nbytes, alignment)
            blocks[storage.data_ptr] = storage
            return storage.data_ptr

        def free(self, device, ptr, nbytes, stream):
            del blocks[ptr]

    for kind in vmmem.NaiveAllocator, vmmem.PooledAllocator:
        with budget(kind("cpu", backend=Borrower())) as outer:
            array = np.ones(1000)
        array.resize(MIB // 2, refcheck=False)
        assert outer.stats().live_blocks == 1
        del array
        outer.release()
        assert outer.stats().live_blocks == allocator.stats().live_blocks == 0


def test_bad_arguments_leave_no_budget(pool):
    with pytest.raises(TypeError, match="hosts must be True or False"):
        vmmem.use_allocator(pool, hosts="numpy").__enter__()
    with pytest.raises(ValueError, match="needs an allocator of the CPU or of a CUDA device"):
        budget(vmmem.PooledAllocator("pinned")).__enter__()
    assert vmmem.empty(1).storage.allocator is not pool


@pytest.mark.sim
def test_a_budget_of_a_device_leaves_cpu_tensors_alone(model, pool):
    on_device = vmmem.PooledAllocator("cuda:0")
    with budget(on_device):
        assert handler_name() == "default_allocator"
        model(X)
    with budget(pool), budget(on_device):
        assert owner(model(X), [pool])
        assert on_device.stats().allocs == 0
        assert vmmem.empty(1, device="cuda:0").storage.allocator is on_device


def test_a_library_that_cannot_follow_is_reported(tmp_path):
    (tmp_path / "tvm.py").write_text("__version__ = '0.1'")
    output = run_python(f"""
        import warnings
        sys.path.insert(0, {str(tmp_path)!r})
        pool = vmmem.PooledAllocator("cpu")
        with warnings.catch_warnings(record=True) as warned, vmmem.use_allocator(pool, hosts=True):
            warnings.simplefilter("always")
            import tvm
        print(*[warning.message for warning in warned], sep="\\n")
        try:
            vmmem.use_allocator(pool, hosts=True).__enter__()
        except vmmem.HookError as error:
            print(error)
    """)
    reason = "TVM 0.1 is not supported: the hook needs at least 0.27, below 0.28"
    assert output.splitlines() == [f"tvm does not follow budgets: {reason}", reason]


def test_the_example_server_sheds_only_the_huge_request():
    lines = run(sys.executable, ROOT / "examples/shed_load.py").stdout.splitlines()
    assert [line.split()[2] for line in lines] == ["200", "200", "413", "200", "200"]
    page = (ROOT / "docs/embedding.rst").read_text()
    assert textwrap.indent("\n".join(lines), "   ") in page


def test_a_budget_stands_apart_from_the_limit_of_vmmem_run(tmp_path):
    program = """if True:
        import numpy as np, vmmem
        usual, pool = vmmem.MemoryManager().get_allocator("cpu"), vmmem.PooledAllocator("cpu")
        with vmmem.use_allocator(pool, hosts=True):
            inside = np.empty(32 << 20, "uint8")
        outside = np.empty(1 << 20, "uint8")
        print(pool.owns(inside.ctypes.data), usual.owns(outside.ctypes.data))
    """
    result = command("run", "--limit", "16MiB", "-c", program, cwd=tmp_path)
    assert result.stdout == "True True\n"


@peers
def test_libraries_that_are_imported_inside_the_block_follow_it():
    program = """
        from hosts.host_models import *
        pool = vmmem.PooledAllocator("cpu")
        with vmmem.use_allocator(pool, hosts=True):
            import vmmem.integrations.onnxruntime  # which imports its library
            import torch
            kept = [torch.ones(5).numpy(), onnx_session()(square(9))]
        print([pool.owns(result.ctypes.data) for result in kept])
    """
    assert run_python(program) == "[True, True]\n"


@peers
def test_a_tensor_is_resized_within_the_budget_that_is_open_then(torch):
    first, second = new_pools(2)
    with budget(first):
        tensor = torch.arange(10)
    with budget(second):
        tensor.resize_(100_000)
    assert second.owns(tensor.data_ptr())
    assert (first.stats().live_blocks, tensor[:10].sum()) == (0, 45)


@peers
def test_sessions_that_share_options_all_follow_unless_they_opt_out(pool):
    onnxruntime = importlib.import_module("onnxruntime")
    shared, refusing = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    refusing.add_session_config_entry("session.use_env_allocators", "0")
    earlier = onnx_session()
    with budget(pool):
        sessions = [onnx_session(shared), onnx_session(shared), onnx_session(refusing), earlier]
        assert [owner(session(X), [pool]) for session in sessions] == [pool, pool, None, None]
