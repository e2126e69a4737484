"""Storage.from_file."""

import errno
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from allocators.test_interrupts import interrupt_everywhere
from support import GIB, bytes_at, run_python
from weight_files import descriptors_in, mappings_in

import vmmem
from vmmem import Storage
from vmmem.storage import mapped_files

MODES = ["r", "c", "r+"]
CONTENT = np.random.default_rng(0).bytes(2 * mmap.PAGESIZE + 100)
SIZE = len(CONTENT)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    return tmp_path / "data"


def whole(storage):
    return storage.alloc_ndarray(0, storage.nbytes, "uint8")


@pytest.mark.parametrize("mode", MODES)
def test_any_range_has_the_file_s_bytes(path, mode):
    for offset in 0, 1, mmap.PAGESIZE - 1, mmap.PAGESIZE, mmap.PAGESIZE + 3, SIZE - 1, SIZE:
        for nbytes in None, 0, min(2, SIZE - offset), SIZE - offset:
            storage = Storage.from_file(path, offset, nbytes, mode=mode)
            assert bytes(whole(storage)) == CONTENT[offset:][:nbytes]
            assert (storage.device, storage.allocator) == (vmmem.cpu(), None)
            assert storage.readonly == (mode == "r")


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_file(path, mode):
    path.write_bytes(b"")
    x = Storage.from_file(path, mode=mode).alloc_ndarray(0, (0, 3), "float64")
    assert np.asarray(x).shape == pickle.loads(pickle.dumps(x)).shape == (0, 3)
    assert path.read_bytes() == b""


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("offset", "nbytes"),
    [(0, SIZE + 1), (1, SIZE), (SIZE + 1, None), (SIZE + 1, 0), (2**62, 2**62)],
)
def test_a_range_past_the_end_is_refused(path, mode, offset, nbytes):
    with pytest.raises(vmmem.InvalidValueError, match=f"data', which has {SIZE:,} bytes"):
        Storage.from_file(path, offset, nbytes, mode=mode)
    assert path.read_bytes() == CONTENT


def test_a_file_of_more_than_the_machine_s_memory(path):
    os.truncate(path, 1024 * GIB)
    whole(Storage.from_file(path, 1024 * GIB - 3, mode="r+")).copyfrom([1, 2, 3])
    storage = Storage.from_file(path, mode="c")
    assert bytes(storage.alloc_ndarray(1024 * GIB - 4, 4, "uint8")) == b"\0\1\2\3"
    path.unlink()


@pytest.mark.parametrize("mode", MODES)
def test_only_one_mode_writes_to_the_file(path, mode):
    storage, other = Storage.from_file(path, 5, 3, mode=mode), Storage.from_file(path)
    bytes_at(storage.data_ptr, 3)[:] = 7  # as PyTorch would, whatever the flag says
    assert bytes(whole(storage)) == b"\7\7\7"
    expected = CONTENT[:5] + b"\7\7\7" + CONTENT[8:] if mode == "r+" else CONTENT
    assert path.read_bytes() == bytes(whole(other)) == expected


def test_the_default_is_read_only(path):
    x = whole(Storage.from_file(path, nbytes=1))
    assert not np.asarray(x).flags.writeable
    with pytest.raises(vmmem.InvalidValueError, match="read-only"):
        x.copyfrom([1])


@pytest.mark.peers
def test_pytorch_can_write_to_a_read_only_mapping_but_not_to_its_file(path, torch):
    assert not torch.from_dlpack(whole(Storage.from_file(path))).zero_().any()
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize("holder", [whole, np.asarray, memoryview, np.from_dlpack])
def test_the_mapping_ends_with_its_last_holder(path, holder, no_gc):
    storage = Storage.from_file(path, 3, mode="c")
    held = holder(storage if holder is whole else whole(storage))
    del storage
    assert (mappings_in(path.parent), descriptors_in(path.parent)) == (1, 0)
    assert bytes(held) == CONTENT[3:]
    del held
    assert mappings_in(path.parent) == 0


def test_a_mapping_outlasts_its_file_s_name(path):
    storage, new = Storage.from_file(path), path.with_name("new")
    new.write_bytes(b"new")
    new.replace(path)
    path.unlink()
    assert bytes(whole(storage)) == CONTENT


@pytest.mark.parametrize("mode", MODES)
def test_a_change_in_place_shows_except_on_private_pages(path, mode):
    storage = Storage.from_file(path, mode=mode)
    bytes_at(storage.data_ptr, SIZE)[-1] = 7
    with path.open("r+b") as file:
        file.write(b"x" * SIZE)
    last_page = b"x" * 100 if mode == "r+" else CONTENT[-100:-1] + b"\7"
    assert bytes(whole(storage)) == b"x" * (SIZE - 100) + last_page


def test_touching_what_a_shrunken_file_lost_ends_the_process(path):
    code = """if True:
        import os, resource, signal, sys, vmmem
        signal.signal(signal.SIGBUS, signal.SIG_DFL)  # in place of ASan's handler
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        storage = vmmem.Storage.from_file(sys.argv[1], mode="c")
        x = memoryview(storage.alloc_ndarray(0, storage.nbytes, "uint8"))
        x[-1] = 1
        os.truncate(sys.argv[1], 10)
        print(list(x[9:12]), flush=True)
        print(x[-1])
    """
    result = subprocess.run(
        [sys.executable, "-P", "-c", code, path], capture_output=True, text=True
    )
    assert (result.stdout, result.returncode) == (f"[{CONTENT[9]}, 0, 0]\n", -signal.SIGBUS)


def test_a_limit_on_data_leaves_room_for_a_read_only_mapping(path):
    os.truncate(path, 64 * GIB)
    code = f"""
        resource.setrlimit(resource.RLIMIT_DATA, (process_bytes("VmData") + GIB,) * 2)
        storage = vmmem.Storage.from_file({str(path)!r})
        print(bytes(storage.alloc_ndarray(0, 4, "uint8")), "wr" in flags_at(storage.data_ptr))
        try:
            vmmem.Storage.from_file({str(path)!r}, mode="c")
        except vmmem.OutOfMemoryError as error:
            print(error)
    """
    mapped, refused = run_python(code).splitlines()
    assert mapped == f"{CONTENT[:4]} False"
    assert refused.startswith(f"cannot map {64 * GIB:,} bytes of '{path}'")
    path.unlink()


def test_another_failure_to_map_names_the_file(path):
    with (
        mapped_files.open_regular_file(str(path)) as file,
        pytest.raises(PermissionError) as caught,
    ):
        mapped_files.map_range(file, 0, 10, "r+")
    assert (caught.value.errno, caught.value.filename) == (errno.EACCES, str(path))


@pytest.mark.parametrize("read", [Storage.from_file, vmmem.load_safetensors])
def test_only_a_regular_file_is_opened(tmp_path, monkeypatch, read):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    os.mkdir("folder")
    os.mkfifo("pipe")
    os.mkfifo("pipe.json")
    os.symlink(os.devnull, "device")
    with socket.socket(socket.AF_UNIX) as unused:
        unused.bind("socket")
    for name in "folder", "pipe", "pipe.json", "device", "socket":
        kind = name.removesuffix(".json")
        with pytest.raises(vmmem.InvalidValueError, match=f"'{name}' is a {kind}, not a regular"):
            read(name)


def test_a_missing_file_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Storage.from_file(tmp_path / "absent", mode="r+")
    assert not list(tmp_path.iterdir())


def test_a_path_may_be_bytes_that_are_not_text(path):
    name = os.fsencode(path) + b"\xff"
    os.rename(path, name)
    assert Storage.from_file(name).nbytes == Storage.from_file(os.fsdecode(name)).nbytes == SIZE


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"path": 0}, vmmem.InvalidTypeError, "path must be"),
        ({"path": "a\0"}, vmmem.InvalidValueError, "no file's name"),
        ({"path": "\ud800"}, vmmem.InvalidValueError, "no file's name"),
        ({"offset": -1}, vmmem.InvalidValueError, "offset"),
        ({"nbytes": -1}, vmmem.InvalidValueError, "nbytes"),
        ({"nbytes": 1.0}, vmmem.InvalidTypeError, "nbytes"),
        ({"mode": "w+"}, vmmem.InvalidValueError, "mode must be"),
        ({"mode": ["r"]}, vmmem.InvalidTypeError, "mode must be"),
    ],
)
def test_bad_arguments(path, arguments, error, message):
    with pytest.raises(error, match=message):
        Storage.from_file(**{"path": path} | arguments)
    assert path.read_bytes() == CONTENT


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_ctrl_c_leaks_no_mapping_and_no_descriptor(path, no_gc):
    for _ in interrupt_everywhere(lambda: Storage.from_file(path, 3)):
        assert (mappings_in(path.parent), descriptors_in(path.parent)) == (0, 0)
