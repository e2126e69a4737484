import inspect
import sys
import textwrap
import weakref

import numpy as np
import pytest
from support import run, run_python

import vmmem


def test_attributes():
    x = vmmem.NDArray.empty((2, 3, 4), "int16")
    assert isinstance(x, vmmem.NDArray)
    assert (x.shape, x.strides, x.ndim, x.size, x.nbytes) == ((2, 3, 4), (12, 4, 1), 3, 24, 48)
    assert (x.dtype, x.device, x.offset, x.readonly) == ("int16", vmmem.cpu(), 0, False)
    assert x.storage is x.storage
    assert (x.storage.data_ptr, x.storage.nbytes) == (x.data_ptr, 48)
    assert repr(x.view(2, offset=4)) == (
        f"NDArray(shape=(2,), dtype='int16', device='cpu', offset=4, data_ptr={x.data_ptr + 4:#x})"
    )
    assert inspect.signature(vmmem.empty) == inspect.signature(vmmem.zeros)
    with pytest.raises(TypeError):
        x + x
    gone = weakref.ref(x)
    del x
    assert gone() is None


@pytest.mark.parametrize(
    "shape", [(), 0, 5, [2, 3], (3, 0, 2), np.int8(4), np.array([2, 2]), np.array(3), (1,) * 64]
)
def test_shapes_are_read_as_numpy_reads_them(shape):
    expected = np.zeros(shape, np.float32)
    np.testing.assert_array_equal(np.asarray(vmmem.zeros(shape)), expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        (-1, ValueError),
        ((0, -1), ValueError),
        ((0, 2**62, 2**62), ValueError),
        ((2**64,), ValueError),
        ((1,) * 65, ValueError),
        (range(10**12), ValueError),
        ((2.0,), TypeError),
        (True, TypeError),
        ("12", TypeError),
        (None, TypeError),
        ([[1]], TypeError),
    ],
)
def test_a_bad_shape_is_named(shape, error):
    with pytest.raises(error, match="shape") as caught:
        vmmem.empty(shape)
    assert isinstance(caught.value, vmmem.Error)
    assert repr(shape) in str(caught.value)


def test_call_errors():
    assert vmmem.empty(**{"".join(["sha", "pe"]): 3}).shape == (3,)
    for call, message in [
        (lambda: vmmem.empty(), "missing .*shape"),
        (lambda: vmmem.empty(1, shape=1), "multiple .*shape"),
        (lambda: vmmem.zeros(1, order="C"), "zeros.*order"),
        (lambda: vmmem.empty(1, "int8", "cpu", None), "at most 3"),
        (lambda: vmmem.NDArray((2, 2)), "vmmem.empty"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_a_view_is_bounded_by_its_array_not_the_storage():
    x = vmmem.array(np.arange(16, dtype=np.int32))
    inner = x.view((2, 2), offset=16)
    assert inner.view(2, offset=8).numpy().tolist() == [6, 7]
    assert inner.view(4, "uint8", 4).offset == 20
    with pytest.raises(ValueError, match="offset 4 needs 16 bytes, but the array's size is 16"):
        inner.view(4, offset=4)
    with pytest.raises(ValueError, match="not contiguous"):
        vmmem.from_dlpack(np.zeros((3, 2)).T).view(6)


AT_EXIT = """
    import copy, sys
    import numpy as np
    import vmmem
    from vmmem.dtypes import SCALARS

    def use(x):
        values = x.numpy()
        assert values.tobytes() == bytes(values.nbytes)
        for src in (np.ones(values.shape, bool), np.ones(values.shape, bool).tolist()):
            x.copyfrom(src if x.dtype.scalar != "int1" else -np.int8(src))
        expected = x.numpy().tobytes()
        assert expected != values.tobytes()
        x.copyfrom(x)
        restore, arguments = x.__reduce_ex__(5)
        for same in (
            x.copyto("cpu"),
            vmmem.array(x.numpy(), x.dtype),
            vmmem.array(x.numpy()),
            vmmem.array([x]),
            vmmem.from_dlpack(x.__dlpack__()),
            copy.deepcopy(x),
            copy.copy(x.storage).alloc_ndarray(0, x.shape, x.dtype),
            restore(*arguments),
        ):
            assert same.numpy().tobytes() == expected, repr(same)

    class Global:
        def __del__(self):
            assert sys.meta_path is None
            for x in self.arrays:
                use(x)
            print(len(self.arrays) - len(SCALARS))

    last = Global()
    names = [*SCALARS, "float32x4", "int4x2"]
    last.arrays = [vmmem.zeros(3, name, sys.argv[1]) for name in names]
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_arrays_work_in_a_finalizer_at_exit(device):
    """Nothing can be imported then, and nothing here has been used before."""
    result = run(sys.executable, "-P", "-c", textwrap.dedent(AT_EXIT), device)
    assert (result.stdout, result.stderr) == ("2\n", "")


def test_hostile_use_raises_and_never_crashes():
    run_python("""
        import copy, gc, pickle, pytest
        pool = vmmem.PooledAllocator("cpu")
        for cls in (vmmem.NDArray, vmmem.Storage, vmmem.PooledAllocator):
            for base in cls.__mro__[1:]:
                with pytest.raises(TypeError):
                    base.__new__(cls)
        for protocol in range(6):
            with pytest.raises(TypeError):
                pickle.dumps(pool, protocol)
        x = pool.empty(4)
        for name in ("data_ptr", "shape", "nbytes", "storage"):
            with pytest.raises(AttributeError):
                setattr(x, name, 0)
        x.storage.__init__(pool.alloc(0))
        pool.__init__("cpu")

        storage = pool.storage(64)
        class Detaches:
            def __index__(self):
                pool.free(storage.detach())
                return 4
        with pytest.raises(ValueError, match="detached"):
            storage.alloc_ndarray(0, (Detaches(),), "int8")

        class Clears:
            def __index__(self):
                shape.clear()
                return 2
        shape = [Clears(), 3, 4]
        assert vmmem.empty(shape).shape == (2, 3, 4)

        for _ in range(200_000):
            x = vmmem.from_dlpack(x.__dlpack__())
        for _ in range(200_000):
            x = vmmem.Storage.from_pointer(64, 0, "cpu", owner=x)
        del x
        assert pool.stats().live_bytes == 0
    """)
