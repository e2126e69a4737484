"""is_out_of_memory, on the errors that the real libraries raise."""

import importlib
import mmap
import sys

import numpy as np
import pytest

import vmmem
from vmmem import is_out_of_memory

HUGE = 2**56  # more than any machine has addresses for


def raised_by(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    pytest.fail("it succeeded")


def caused_by(cause, error):
    error.__cause__ = cause
    return error


def test_python_numpy_the_system_and_vmmem():
    assert is_out_of_memory(raised_by(bytearray, HUGE))
    assert is_out_of_memory(raised_by(np.empty, HUGE))
    assert is_out_of_memory(raised_by(mmap.mmap, -1, 2**62))
    assert is_out_of_memory(raised_by(vmmem.PooledAllocator("cpu", limit=0).empty, 1))


@pytest.mark.parametrize(
    "error",
    [
        raised_by(np.empty, -1),
        raised_by(open, "/no such folder/std::bad_alloc"),
        raised_by(int, "std::bad_alloc"),
        RuntimeError("the model 'out of memory' was not found"),
        RuntimeError("RESOURCE_EXHAUSTED: too many requests"),
        RuntimeError(12, None),
        vmmem.DeviceError("there is no CUDA driver"),
        RecursionError(),
        KeyboardInterrupt(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_other_errors(error):
    assert is_out_of_memory(error) is False


def test_a_cause_counts_but_a_fault_in_a_handler_does_not():
    chain = MemoryError()
    for _ in range(2000):
        chain = caused_by(chain, LookupError())
    assert is_out_of_memory(chain)
    fault = LookupError()
    fault.__context__ = MemoryError()
    assert not is_out_of_memory(fault)
    assert not is_out_of_memory(caused_by(ExceptionGroup("a circle", [fault]), fault))


def test_a_group_counts_if_all_its_members_do():
    inner, other = ExceptionGroup("inner", [MemoryError(), MemoryError()]), KeyError()
    assert is_out_of_memory(ExceptionGroup("outer", [inner, inner]))
    mixed = ExceptionGroup("outer", [inner, other])
    assert not is_out_of_memory(mixed)
    assert [part.exceptions for part in mixed.split(is_out_of_memory)] == [(inner,), (other,)]


@pytest.mark.parametrize("value", [MemoryError, "out of memory", None])
def test_only_an_exception_will_do(value):
    with pytest.raises(TypeError, match="error must be an exception"):
        is_out_of_memory(value)


def test_it_imports_nothing():
    before = set(sys.modules)
    assert not is_out_of_memory(RuntimeError("every library's words are tried on this"))
    assert set(sys.modules) == before


@pytest.mark.peers
def test_pytorch(torch):
    scripted = torch.jit.CompilationUnit("def make(n: int):\n  return torch.empty([n])\n").make
    assert is_out_of_memory(raised_by(torch.empty, HUGE))
    assert is_out_of_memory(raised_by(scripted, HUGE))
    assert is_out_of_memory(raised_by(torch.empty(1).expand(HUGE).unbind))
    assert not is_out_of_memory(raised_by(torch.empty, -1))
    with vmmem.integrations.torch.install(vmmem.NaiveAllocator("cpu", limit=100)):
        assert is_out_of_memory(raised_by(torch.empty, 100))
        assert is_out_of_memory(raised_by(scripted, 100))


@pytest.mark.peers
@pytest.mark.parametrize("arena", [True, False])
def test_onnxruntime(arena):
    onnxruntime = importlib.import_module("onnxruntime")
    model = importlib.import_module("onnx.parser").parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        model (int64[1] size) => (float[N] y) { y = ConstantOfShape(size) }
    """)
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = arena
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("size", huge := np.array([HUGE]))
    binding.bind_output("y")
    assert is_out_of_memory(raised_by(session.run, None, {"size": huge}))
    assert is_out_of_memory(raised_by(session.run_with_iobinding, binding))
    assert not is_out_of_memory(raised_by(session.run, None, {"size": np.array([-1])}))
    assert not is_out_of_memory(raised_by(session.run, ["std::bad_alloc"], {"size": huge}))


@pytest.mark.peers
def test_tvm():
    tvm = importlib.import_module("tvm")
    assert is_out_of_memory(raised_by(tvm.runtime.empty, (HUGE,), "float32"))
    assert not is_out_of_memory(raised_by(tvm.runtime.empty((1,), "int8").copyto, "nowhere"))


@pytest.mark.peers
def test_jax():
    jax = importlib.import_module("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        assert is_out_of_memory(raised_by(lambda: jax.numpy.zeros(HUGE).block_until_ready()))
        assert not is_out_of_memory(raised_by(jax.numpy.zeros, -1))


@pytest.mark.peers
def test_arrow_and_opencv():
    pyarrow, cv2 = map(importlib.import_module, ["pyarrow", "cv2"])
    image = np.zeros((2, 2), np.float32)
    assert is_out_of_memory(raised_by(pyarrow.allocate_buffer, HUGE))
    assert is_out_of_memory(raised_by(cv2.resize, image, (2**28, 2**28)))
    assert not is_out_of_memory(raised_by(pyarrow.array, [1, "a"]))
    assert not is_out_of_memory(raised_by(cv2.blur, image, (0, 0)))


@pytest.mark.peers
def test_cupy():
    """With no GPU to fill, this makes CuPy's errors as CuPy itself does."""
    cuda = importlib.import_module("cupy").cuda
    assert is_out_of_memory(cuda.memory.OutOfMemoryError(HUGE, 0))
    assert is_out_of_memory(cuda.runtime.CUDARuntimeError(2))
    assert not is_out_of_memory(cuda.runtime.CUDARuntimeError(1))
