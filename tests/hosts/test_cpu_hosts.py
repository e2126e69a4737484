"""What every CPU host must do. A missing one is a failure, not a skip."""

import doctest
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from host_models import numpy_model, onnx_session, relax_vm, square, torch_model
from support import MIB, ROOT, TESTS, command, run_python

import vmmem

pytestmark = pytest.mark.peers

MODELS = {
    "numpy": lambda hook: numpy_model,
    "torch": lambda hook: torch_model,
    "onnxruntime": lambda hook: onnx_session(hook and hook.session_options()),
    "tvm": lambda hook: relax_vm(),
}


@pytest.fixture(params=MODELS)
def host(request):
    return request.param


def install(host, *arguments):
    return getattr(vmmem.integrations, host).install(*arguments)


def is_from(allocator, array):
    return allocator.owns(array.ctypes.data)


def test_outputs_are_bit_equal_and_outlive_the_hook(host, allocator):
    inputs = [square(side) for side in (1, 37, 300, 64)]
    plain = list(map(MODELS[host](None), inputs))
    with install(host, allocator) as hook:
        hooked = list(map(MODELS[host](hook), inputs))
    assert not hook.installed
    assert not is_from(allocator, MODELS[host](None)(inputs[1]))
    assert all(is_from(allocator, result) for result in hooked)
    assert [result.tobytes() for result in hooked] == [result.tobytes() for result in plain]
    del hooked
    assert allocator.stats().live_blocks == 0


def test_memory_outlives_its_allocator_s_last_reference(host):
    x = square(200)
    with install(host, vmmem.PooledAllocator("cpu")) as hook:
        model = MODELS[host](hook)
        result = model(x)
    del hook
    vmmem.MemoryManager().clear()
    assert result.tobytes() == model(x).tobytes()


def test_out_of_memory_is_the_host_s_error_and_the_host_recovers(host, pool):
    errors = {
        "torch": "torch.OutOfMemoryError",
        "onnxruntime": "onnxruntime.capi.onnxruntime_pybind11_state.RuntimeException",
    }
    module, _, name = errors.get(host, "builtins.MemoryError").rpartition(".")
    small, large = square(50), square(1200)
    pool.limit = 4 * MIB
    with install(host, pool) as hook:
        model = MODELS[host](hook)
        before = model(small).tobytes()
        with pytest.raises(getattr(importlib.import_module(module), name)) as raised:
            model(large)
        assert host == "numpy" or "out of memory on cpu" in str(raised.value)
        assert model(small).tobytes() == before


def test_the_latest_hook_that_is_still_installed_serves(host):
    pools, x = [vmmem.PooledAllocator("cpu") for _ in range(3)], square(8)
    first, second, third = [install(host, pool) for pool in pools]
    second.uninstall()
    second.uninstall()
    assert is_from(pools[2], MODELS[host](third)(x))
    third.uninstall()
    assert is_from(pools[0], MODELS[host](first)(x))
    first.uninstall()


def test_the_default_allocator_is_the_manager_s(host, manager):
    with install(host) as hook:
        assert hook.allocator is manager.get_allocator("cpu")


def test_a_failed_install_leaves_no_hook(host):
    full = vmmem.NaiveAllocator("cpu", limit=0)
    with pytest.raises(Exception, match=r"out of memory|Unable to allocate"):
        install(host, full)
    assert MODELS[host](None)(square(8)).shape == (8, 8)
    with pytest.raises(TypeError, match="allocator"):
        install(host, "pooled")


@pytest.mark.parametrize("version", ["0.1.2", "99.0.0.dev1"])
def test_an_unsupported_version_is_refused_by_name(host, version, monkeypatch):
    monkeypatch.setattr(importlib.import_module(host), "__version__", version)
    with pytest.raises(vmmem.HookError, match=f"{version} is not supported"):
        install(host)


@pytest.mark.parametrize("host", ["torch", "onnxruntime", "tvm"])
def test_threads_share_a_hook(host, pool):
    inputs = [square(side) for side in range(20, 60)]
    with install(host, pool) as hook, ThreadPoolExecutor(4) as threads:
        expected = [MODELS[host](hook)(x).tobytes() for x in inputs]
        results = list(threads.map(lambda x: MODELS[host](hook)(x), inputs))
    assert all(is_from(pool, result) for result in results)
    assert [result.tobytes() for result in results] == expected


def test_all_four_share_one_pool_with_a_limit(pool):
    inputs = [square(side) for side in (500, 33, 410, 256)]

    def through_all(hooks):
        models = [MODELS[host](hooks.get(host)) for host in MODELS]
        for x in inputs:
            for model in models:
                x = model(x)
                assert is_from(pool, x) == bool(hooks)
            yield x.tobytes()

    expected, pool.limit = list(through_all({})), 64 * MIB
    hooks = {host: install(host, pool) for host in MODELS}
    try:
        with vmmem.tracing.record(pool) as trace:
            assert list(through_all(hooks)) == expected
    finally:
        for hook in hooks.values():
            hook.uninstall()
    stats = pool.stats()
    assert stats.live_blocks == 0
    assert stats.peak_live_bytes == trace.lifetimes.peak_live_bytes > 16 * MIB
    assert stats.peak_reserved_bytes <= 64 * MIB


def test_a_host_s_blocks_have_the_line_that_called_it(host, pool):
    with install(host, pool) as hook:
        model, x = MODELS[host](hook), square(64)
        with vmmem.tracing.record(pool, stacks=True) as trace:
            line = (model(x), sys._getframe().f_lineno)[1]
    here = __file__, line, "test_a_host_s_blocks_have_the_line_that_called_it"
    assert len(trace) > 0
    assert all(here in buffer.stack for buffer in trace)


def test_a_missing_host_names_its_extra():
    output = run_python("""
        for host in "torch", "onnxruntime", "tvm", "cupy":
            sys.modules[host] = None
            try:
                getattr(vmmem.integrations, host)
            except ImportError as error:
                print(f"[{host}]" in str(error))
    """)
    assert output.split() == ["True"] * 4


UNMODIFIED = """
import vmmem.integrations.tvm  # the program may import vmmem's module before the host's
from host_models import *
pool, x = vmmem.MemoryManager().get_allocator("cpu"), square(40)
kept = [model(x) for model in (numpy_model, torch_model, onnx_session(), relax_vm())]
print([pool.owns(result.ctypes.data) for result in kept])
"""


def test_vmmem_run_hooks_each_host_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(UNMODIFIED)
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "hosts"))
    result = command("run", "--limit", "256MiB", tmp_path / "program.py")
    assert (result.returncode, result.stdout) == (0, f"{[True] * 4}\n")
    assert "numpy hooked, torch hooked, onnxruntime hooked, tvm hooked" in result.stderr


def test_the_examples_in_the_docs(host):
    page = ROOT / f"docs/hosts/{host}.rst"
    results = doctest.testfile(str(page), module_relative=False, globs={"np": np, "vmmem": vmmem})
    assert results.attempted > results.failed == 0
