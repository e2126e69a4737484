"""Exchange with PyTorch, JAX and tvm-ffi. A missing one is a failure, not a skip."""

import contextlib
import importlib

import numpy as np
import pytest
from support import ROOT, compile_c

import vmmem
from vmmem.dtypes import SCALARS

pytestmark = pytest.mark.peers

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
SHARED = ["bool", "int8", "uint8", "int32", "float16", "bfloat16", "float8_e4m3fn", "complex64"]


@pytest.fixture(scope="module")
def jnp():
    return importlib.import_module("jax.numpy")


@pytest.fixture(scope="module")
def tvm_ffi():
    return importlib.import_module("tvm_ffi")


@pytest.mark.parametrize("dtype", SHARED)
def test_torch_both_ways(torch, pool, no_gc, dtype):
    x = vmmem.array(VALUES, dtype, allocator=pool)
    tensor = torch.from_dlpack(x)
    assert (tensor.data_ptr(), tensor.dtype) == (x.data_ptr, getattr(torch, dtype))
    assert tensor.tolist() == x.numpy().tolist()
    back = vmmem.from_dlpack(tensor.T)
    assert (back.data_ptr, back.dtype, back.strides) == (x.data_ptr, dtype, (1, 6))
    del x, tensor
    assert pool.stats().live_blocks == 1
    del back
    assert pool.stats().live_blocks == 0


def test_torch_edge_cases(torch):
    assert torch.from_dlpack(vmmem.empty((0, 3))).shape == (0, 3)
    assert torch.from_dlpack(vmmem.array(2.5)).item() == 2.5
    assert torch.from_dlpack(vmmem.zeros(3, "float4_e2m1fnx2")).dtype == torch.float4_e2m1fn_x2
    assert vmmem.from_dlpack(torch.empty(0, 3)).shape == (0, 3)
    assert vmmem.from_dlpack(torch.utils.dlpack.to_dlpack(torch.ones(2))).numpy().sum() == 2
    halves = torch.tensor([0.5, 1.5], dtype=torch.bfloat16)
    assert vmmem.array(halves).numpy().tolist() == [0.5, 1.5]
    assert vmmem.empty(2).copyfrom(halves).numpy().tolist() == [0.5, 1.5]


def test_torch_s_lazy_signs_are_applied_or_refused(torch):
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    for lazy, expected in [(conjugate, [1 - 2j, 3 + 4j]), (conjugate.imag, [-2, 4])]:
        same_dtype = vmmem.array(lazy)
        for result in (
            same_dtype,
            vmmem.empty(2, same_dtype.dtype).copyfrom(lazy),
            vmmem.array(lazy, "complex128"),
            vmmem.empty(2, "complex128").copyfrom(lazy),
            vmmem.from_dlpack(lazy.resolve_conj().resolve_neg()),
        ):
            assert result.numpy().tolist() == expected
        with pytest.raises(vmmem.ExchangeError, match=r"resolve_(neg|conj)\(\)"):
            vmmem.from_dlpack(lazy)
        for in_a_list in ([lazy], list(lazy)):
            with pytest.raises(RuntimeError, match="resolve_"):
                vmmem.array(in_a_list)


@pytest.mark.parametrize(
    "source",
    [VALUES[::-1], VALUES[:1][::-1], VALUES.T, np.broadcast_to(VALUES[0], (3, 6))],
    ids=["reversed", "reversed single row", "transposed", "broadcast"],
)
def test_odd_strides_reach_torch_with_the_right_values(torch, source):
    """pytorch/pytorch 188023"""
    assert torch.from_dlpack(vmmem.from_dlpack(source)).tolist() == source.tolist()


@pytest.mark.parametrize("dtype", SHARED)
def test_jax_both_ways(jnp, dtype):
    x = vmmem.array(VALUES, dtype)
    shared = jnp.from_dlpack(x)
    assert (shared.unsafe_buffer_pointer(), shared.dtype.name) == (x.data_ptr, dtype)
    back = vmmem.from_dlpack(shared)
    assert (back.data_ptr, back.numpy().tolist()) == (x.data_ptr, shared.tolist())


def test_jax_never_copies_fresh_or_recycled_blocks(jnp, allocator):
    """jax-ml/jax 29810"""
    for size in [*range(1, 40_000, 400)] * 2:
        x = allocator.empty(size, "uint8")
        assert jnp.from_dlpack(x).unsafe_buffer_pointer() == x.data_ptr


@pytest.mark.parametrize("dtype", [*SCALARS, "float32x4", "int4x2"])
def test_tvm_ffi_agrees_on_every_dtype(tvm_ffi, pool, no_gc, dtype):
    x = pool.empty((3, 8), dtype)
    tensor = tvm_ffi.from_dlpack(x)
    assert (tensor.data_ptr(), tuple(tensor.shape)) == (x.data_ptr, (3, 8))
    if not dtype.startswith("complex"):  # TVM has no name for those
        assert str(tensor.dtype) == dtype
    back = vmmem.from_dlpack(tensor)
    assert (back.data_ptr, back.dtype, back.nbytes) == (x.data_ptr, dtype, x.nbytes)
    del x, tensor, back
    assert pool.stats().live_blocks == 0


def test_our_dlpack_declarations_match_the_real_header(tvm_ffi, tmp_path):
    headers = importlib.import_module("tvm_ffi.libinfo").find_dlpack_include_path()
    includes = f"-I{headers}", f"-I{ROOT}/vmmem/native/extension"
    assert compile_c("dlpack_layout.c", tmp_path / "layout.o", "-c", *includes, link=False).exists()


def test_torch_s_dtypes_mean_what_they_do_in_dlpack(torch):
    accepted = set()
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        with contextlib.suppress(vmmem.InvalidValueError):
            x = vmmem.zeros(4, dtype)
            accepted.add(dtype)
            assert torch.from_dlpack(x).dtype == x.dtype == dtype
    assert {getattr(torch, name) for name in SHARED} | {torch.float4_e2m1fn_x2} <= accepted
    assert not {torch.int4, torch.qint8, torch.bits8} & accepted


def test_torch_takes_views_whole(torch):
    x = vmmem.array(VALUES)
    for index in np.s_[1, (1, 2), (slice(1, 3), None, slice(None, None, 2)), ::-1, :0]:
        for convert in (torch.from_dlpack, torch.as_tensor):
            assert convert(x[index]).tolist() == VALUES[index].tolist()
    x[:, 0] = torch.tensor(-1.0)
    assert x[:, 0].numpy().tolist() == [-1] * 4


def test_a_tvm_ffi_function_takes_and_returns_arrays(tvm_ffi, pool, no_gc):
    echo, x = tvm_ffi.get_global_func("testing.echo"), vmmem.array(VALUES, allocator=pool)
    result = echo(x[1:, ::2])
    assert isinstance(result, vmmem.NDArray)
    assert (result.data_ptr, result.strides, result.readonly) == (x.data_ptr + 24, (6, 2), False)
    assert echo(x[::-1]).numpy().tolist() == VALUES[::-1].tolist()
    frozen = vmmem.Storage.from_pointer(x.data_ptr, 96, "cpu", readonly=True)
    assert echo(frozen.alloc_ndarray(4, 2, "float32")).readonly
    del x, result
    assert pool.stats().live_blocks == 0


@pytest.mark.cuda
def test_a_tvm_ffi_function_stays_on_the_stream_that_was_chosen(tvm_ffi):
    witness = importlib.import_module("witness")
    own, chosen, device = vmmem.Stream(), vmmem.Stream(), tvm_ffi.device("cuda:0")
    x, seen = vmmem.zeros(8, "uint8", "cuda", stream=own), []

    @tvm_ffi.convert
    def kernel(_tensor):
        stream = tvm_ffi.get_raw_stream(device)
        seen.append((stream, witness.peek(x, stream)[0]))

    witness.queue_fill(x, 1, own)
    kernel(x)
    witness.queue_fill(x, 2, own)
    with tvm_ffi.use_raw_stream(device, chosen.handle):
        kernel(x)
    assert seen == [(0, 1), (chosen.handle, 2)]
