import ctypes
import gc
import importlib
import weakref

import pytest
from dlpack_structs import Handmade, Versioned
from host_models import onnx_session, relax_vm, square
from support import ROOT, MallocBackend, compile_c

import vmmem

pytestmark = pytest.mark.peers


@pytest.fixture
def onnxruntime():
    return importlib.import_module("onnxruntime")


@pytest.fixture
def tvm():
    return importlib.import_module("tvm")


def uses(pool, model):
    result = model(square(9))
    return pool.owns(result.ctypes.data)


def test_sessions_join_through_their_options(onnxruntime, pool):
    options = onnxruntime.SessionOptions()
    with vmmem.integrations.onnxruntime.install(pool) as hook:
        assert hook.session_options(hook.session_options(options)) is options
        joined = onnx_session(options)
        assert not uses(pool, onnx_session())
    assert uses(pool, joined)
    assert not uses(pool, onnx_session(options))
    with pytest.raises(vmmem.HookError, match="uninstalled"):
        hook.session_options()


def test_all_sessions_join_unless_they_opt_out(onnxruntime, pool):
    refusing = onnxruntime.SessionOptions()
    refusing.add_session_config_entry("session.use_env_allocators", "0")
    with vmmem.integrations.onnxruntime.install(pool, all_sessions=True):
        assert uses(pool, onnx_session())
        assert uses(pool, onnx_session(onnxruntime.SessionOptions()))
        assert not uses(pool, onnx_session(refusing))
    with vmmem.integrations.onnxruntime.install(pool):
        assert not uses(pool, onnx_session())


@pytest.mark.parametrize("exec_mode", ["bytecode", "compiled"])
def test_a_vm_follows_the_hook_on_and_off(pool, exec_mode):
    with vmmem.integrations.tvm.install(pool):
        model = relax_vm(exec_mode)
        hooked = model(square(9))
    assert pool.owns(hooked.ctypes.data)
    assert not uses(pool, model)
    assert model(square(9)).tobytes() == hooked.tobytes()


def test_tvm_lets_an_allocator_go_with_its_last_tensor(tvm):
    backend = MallocBackend()
    with vmmem.integrations.tvm.install(vmmem.PooledAllocator("cpu", backend=backend)):
        tensor = tensor_from_vm(tvm, tvm.cpu())
    alive = weakref.ref(backend)
    del backend
    assert alive().blocks
    del tensor
    gc.collect()
    assert alive() is None


def tensor_from_vm(tvm, devices, index=0, scope="global", offset=0, length=4):
    """A tensor of `length` floats from a storage of 256 bytes."""
    code = tvm.relax.ExecBuilder()
    constant, shape = code.convert_constant, tvm.runtime.ShapeTuple
    with code.function("main", num_inputs=0):
        size, byte = constant(shape([256])), constant(tvm.DataType("uint8"))
        request = [code.vm_state(), size, code.imm(index), byte, constant(scope)]
        code.emit_call("vm.builtin.alloc_storage", request, dst=code.r(0))
        view = [code.imm(offset), constant(shape([length])), constant(tvm.DataType("float32"))]
        code.emit_call("vm.builtin.alloc_tensor", [code.r(0), *view], dst=code.r(1))
        code.emit_ret(code.r(1))
    return tvm.relax.VirtualMachine(code.get(), devices)["main"]()


def test_a_view_is_checked_and_has_its_offset_in_its_address(tvm, pool):
    with vmmem.integrations.tvm.install(pool):
        tensor = tensor_from_vm(tvm, tvm.cpu(), scope="", offset=192, length=16)
        assert tensor.data_ptr() - pool.base_ptr(tensor.data_ptr()) == 192
        for offset, length in (192, 17), (-64, 1), (0, 2**62):
            with pytest.raises(ValueError, match="does not fit its storage"):
                tensor_from_vm(tvm, tvm.cpu(), offset=offset, length=length)


def outcome(call):
    try:
        return str(call().device)
    except Exception as error:
        return type(error), str(error)


def test_other_scopes_and_devices_go_to_tvm(tvm, pool):
    # TVM's own memory for a second kind of device, with no such hardware.
    cpu_api = tvm.get_global_func("device_api.cpu")
    tvm.register_global_func("device_api.ext_dev", cpu_api, override=True)
    calls = [
        lambda: tensor_from_vm(tvm, tvm.cpu(), scope="global.texture"),
        lambda: tensor_from_vm(tvm, [tvm.device("ext_dev"), tvm.cpu()]),
        lambda: tensor_from_vm(tvm, tvm.cpu(), index=5),
    ]
    plain = list(map(outcome, calls))
    assert plain[1] == "ext_dev:0"
    with vmmem.integrations.tvm.install(pool):
        before = pool.stats().allocs
        assert list(map(outcome, calls)) == plain
        assert pool.stats().allocs == before
        assert pool.owns(
            (kept := tensor_from_vm(tvm, [tvm.device("ext_dev"), tvm.cpu()], 1)).data_ptr()
        ), kept


def test_kernels_allocate_through_the_environment(pool):
    tvm_ffi = importlib.import_module("tvm_ffi")
    library = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())
    handle = ctypes.c_void_p()

    def allocate(device_type):
        made = Handmade((30, 5), device_type=device_type)
        prototype = ctypes.byref(made.struct, Versioned.data.offset)
        return library.TVMFFIEnvTensorAlloc(prototype, ctypes.byref(handle))

    with vmmem.integrations.tvm.install(pool):
        assert allocate(vmmem.cuda().type) != 0
        assert allocate(vmmem.cpu().type) == 0
    assert pool.stats().live_bytes == 600
    library.TVMFFIObjectDecRef(handle)
    assert pool.stats().live_bytes == 0
    assert allocate(vmmem.cpu().type) != 0


def test_our_tvm_declarations_match_the_real_header(tmp_path):
    libinfo = importlib.import_module("tvm_ffi.libinfo")
    folders = libinfo.find_include_path(), libinfo.find_dlpack_include_path(), ROOT / "vmmem/native"
    includes = [f"-I{folder}" for folder in folders]
    assert compile_c("tvm_layout.c", tmp_path / "layout.o", "-c", *includes, link=False).exists()
