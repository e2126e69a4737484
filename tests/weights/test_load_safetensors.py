"""Loading good files on the CPU, and what happens when reading or allocating fails."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from allocators.test_interrupts import interrupt_everywhere
from support import MIB, MallocBackend, process_bytes, run_python
from weight_files import (
    assert_loaded,
    descriptors_in,
    entry,
    file_bytes,
    mappings_in,
    random_tensor,
    save,
)

import vmmem
from vmmem import load_safetensors

# The format's name for each dtype, vmmem's name, and the bits of one value.
DTYPES = [
    ("BOOL", "bool", 8),
    *[(f"U{bits}", f"uint{bits}", bits) for bits in (8, 16, 32, 64)],
    *[(f"I{bits}", f"int{bits}", bits) for bits in (8, 16, 32, 64)],
    *[(f"F{bits}", f"float{bits}", bits) for bits in (16, 32, 64)],
    ("BF16", "bfloat16", 16),
    ("C64", "complex64", 64),
    ("F8_E4M3", "float8_e4m3fn", 8),
    ("F8_E5M2", "float8_e5m2", 8),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
    ("F8_E8M0", "float8_e8m0fnu", 8),
    ("F6_E2M3", "float6_e2m3fn", 6),
    ("F6_E3M2", "float6_e3m2fn", 6),
    ("F4", "float4_e2m1fn", 4),
]

# One byte puts the last two tensors out of line.
MIXED = {
    "aligned": random_tensor("F32", [2, 3], 24),
    "byte": random_tensor("U8", [], 1),
    "misaligned": random_tensor("F16", [5], 10),
    "last": random_tensor("I64", [2], 16),
}


@pytest.fixture
def mixed(tmp_path):
    return save(tmp_path / "model.safetensors", MIXED)


@pytest.mark.parametrize("misalignment", range(8))
def test_every_dtype_at_every_alignment(tmp_path, misalignment):
    tensors = {code: random_tensor(code, [2, 4], bits) for code, _, bits in DTYPES}
    tensors |= {"empty": ("F64", (3, 0), b""), "scalar": random_tensor("F64", [], 8)}
    tensors |= {"empty at the end": ("F32", (0,), b"")}
    loaded = load_safetensors(save(tmp_path / "model", tensors, misalignment))
    assert_loaded(loaded, tensors)
    assert [loaded[code].dtype for code, _, _ in DTYPES] == [name for _, name, _ in DTYPES]


def test_a_file_that_the_safetensors_library_wrote(tmp_path):
    dtypes = ["bool", "int8", "uint16", "float16", "int32", "float32", "float64", "complex64"]
    saved = {f'{dtype} "é\n😀': np.arange(6).reshape(3, 2).astype(dtype) for dtype in dtypes}
    saved |= {"": np.array(1.5), "empty": np.zeros((0, 2), np.int64)}
    safetensors.numpy.save_file(saved, tmp_path / "model", {"long": "é" * MIB})
    loaded = load_safetensors(tmp_path / "model")
    assert loaded.keys() == saved.keys()
    for name, values in saved.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), values, strict=True)


@pytest.mark.parametrize(
    "header", [b"{}", b' \n{ "__metadata__" :\tnull\r} ', b'{"__metadata__":{}}']
)
def test_a_file_with_no_tensors(tmp_path, header):
    (tmp_path / "model").write_bytes(file_bytes(header))
    assert load_safetensors(tmp_path / "model") == {}


def test_the_header_may_be_in_any_order_and_have_other_fields(tmp_path):
    header = {"c": entry("U8", [1], 1, 2) | {"note": [{}]}, "b": entry("U8", [0], 1, 1)}
    (tmp_path / "model").write_bytes(file_bytes(header | {"a": entry("U8", [1], 0, 1)}, b"xy"))
    loaded = load_safetensors(tmp_path / "model")
    assert [(name, bytes(x)) for name, x in loaded.items()] == [
        ("a", b"x"),
        ("b", b""),
        ("c", b"y"),
    ]


def test_only_misaligned_tensors_come_from_the_allocator(mixed, allocator, no_gc):
    loaded = load_safetensors(mixed, allocator=allocator)
    assert [x.storage.allocator for x in loaded.values()] == [None, None, allocator, allocator]
    assert (mappings_in(mixed.parent), descriptors_in(mixed.parent)) == (1, 0)
    del loaded["misaligned"], loaded["aligned"]
    assert (allocator.stats().live_bytes, mappings_in(mixed.parent)) == (16, 1)
    del loaded
    assert (allocator.stats().live_bytes, mappings_in(mixed.parent)) == (0, 0)


def test_use_allocator_serves_unless_an_allocator_is_given(mixed, pool):
    other = vmmem.NaiveAllocator("cpu")
    with vmmem.use_allocator(pool):
        assert load_safetensors(mixed)["last"].storage.allocator is pool
        assert load_safetensors(mixed, allocator=other)["last"].storage.allocator is other


def test_writing_to_a_tensor_changes_neither_the_file_nor_another_load(mixed):
    content, loaded, other = mixed.read_bytes(), load_safetensors(mixed), load_safetensors(mixed)
    for x in loaded.values():
        np.asarray(x)[...] = 0
        assert not x.numpy().any()
    assert mixed.read_bytes() == content
    assert_loaded(other, MIXED)


@pytest.mark.parametrize(("misalignment", "copied_mib"), [(0, 0), (1, 32)])
def test_rss_grows_only_by_what_is_copied(tmp_path, misalignment, copied_mib):
    size, path = 4 * MIB, tmp_path / "model"
    header = {str(n): entry("F32", [MIB], n * size, (n + 1) * size) for n in range(8)}
    path.write_bytes(file_bytes(header, misalignment=misalignment))
    os.truncate(path, path.stat().st_size + 8 * size)
    pool, before = vmmem.PooledAllocator("cpu"), process_bytes("VmRSS")
    loaded = load_safetensors(path, allocator=pool)
    assert process_bytes("VmRSS") - before < (copied_mib + 8) * MIB
    assert (len(loaded), pool.stats().live_bytes) == (8, copied_mib * MIB)


def test_importing_vmmem_does_not_import_the_loader():
    assert run_python("print('vmmem.weights.loading' in sys.modules)") == "False\n"


def test_bad_arguments(mixed, pool):
    with pytest.raises(vmmem.InvalidTypeError, match="path must be"):
        load_safetensors(None)
    with pytest.raises(vmmem.InvalidValueError, match="unknown device"):
        load_safetensors(mixed, "gpu")
    with pytest.raises(vmmem.InvalidValueError, match="allocator serves cpu"):
        load_safetensors(mixed, "cuda", allocator=pool)
    with pytest.raises(vmmem.DeviceError, match="cannot reach"):
        load_safetensors(
            mixed, "12:0", allocator=vmmem.NaiveAllocator("12:0", backend=MallocBackend())
        )


def assert_nothing_is_held(path, allocator):
    held = allocator.stats().live_blocks, mappings_in(path.parent), descriptors_in(path.parent)
    assert held == (0, 0, 0)


def test_a_refusal_frees_everything_even_while_the_error_is_kept(mixed, no_gc):
    allocator = vmmem.NaiveAllocator("cpu", limit=20)
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        load_safetensors(mixed, allocator=allocator)
    assert caught.value.__traceback__
    assert allocator.stats().allocs == 1
    assert_nothing_is_held(mixed, allocator)


def test_short_reads_are_continued(mixed, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, parts, at: preadv(fd, [parts[0][:3]], at))
    assert_loaded(load_safetensors(mixed), MIXED)


def test_a_disk_error_names_the_file_and_the_tensor(mixed, pool, monkeypatch, no_gc):
    def fail(*arguments):
        del arguments  # the real call has no frame that could keep them
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(OSError, match="tensor 'misaligned': Input/output error") as caught:
        load_safetensors(mixed, allocator=pool)
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(mixed))
    assert_nothing_is_held(mixed, pool)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "tensor 'last': the file shrank"),
        (lambda path: os.utime(path, (0, 0)), "it changed while"),
    ],
    ids=["shrinks", "rewritten"],
)
def test_a_file_that_changes_while_it_is_read(mixed, pool, monkeypatch, no_gc, change, message):
    def change_and_read(*arguments):
        monkeypatch.undo()
        change(mixed)
        return os.preadv(*arguments)

    monkeypatch.setattr(os, "preadv", change_and_read)
    with pytest.raises(vmmem.InvalidValueError) as caught:
        load_safetensors(mixed, allocator=pool)
    assert f"'{mixed}': {message}" in str(caught.value)
    assert_nothing_is_held(mixed, pool)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_leaks_nothing(tmp_path, pool, no_gc):
    path = save(tmp_path / "model", {name: MIXED[name] for name in ("byte", "last")})
    load_safetensors(path)  # so that no import is interrupted
    for _ in interrupt_everywhere(lambda: load_safetensors(path, allocator=pool)):
        assert_nothing_is_held(path, pool)


@pytest.mark.peers
def test_distilgpt2_is_what_the_safetensors_library_reads():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    loaded = load_safetensors(path, allocator=vmmem.PooledAllocator("cpu"))
    with safetensors.safe_open(path, "numpy") as file:
        assert sorted(loaded) == file.keys()
        for name, x in loaded.items():
            ours, theirs = np.asarray(x), file.get_tensor(name)
            assert (ours.dtype, ours.shape, ours.flags.aligned) == (
                theirs.dtype,
                theirs.shape,
                True,
            )
            assert ours.tobytes() == theirs.tobytes()


@pytest.mark.peers
def test_pytorch_gets_back_the_dtypes_that_it_saved(tmp_path, torch):
    from safetensors.torch import save_file

    names = [name for _, name, bits in DTYPES if bits >= 8]
    saved = {name: torch.tensor([[1.0, 2.0, 4.0]]).to(getattr(torch, name)) for name in names}
    pairs = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(saved | {"pairs": pairs}, tmp_path / "model")
    content, loaded = (tmp_path / "model").read_bytes(), load_safetensors(tmp_path / "model")
    assert loaded["pairs"].numpy().tolist() == [[0.5, 1.0, 1.5, 2.0]]
    for name, expected in saved.items():
        tensor = torch.from_dlpack(loaded[name])
        assert (tensor.dtype, tensor.tolist()) == (expected.dtype, expected.tolist())
        tensor.view(torch.uint8).zero_()
    assert (tmp_path / "model").read_bytes() == content
