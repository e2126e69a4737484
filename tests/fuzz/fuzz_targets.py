"""Fuzz targets for vmmem's parsers and importers. Each takes bytes, and must either raise a
vmmem.Error or give a consistent result.

As a script, it runs one under atheris: python fuzz_targets.py TARGET [libFuzzer's options]
"""

import contextlib
import ctypes
import gzip
import re
import struct
import sys
import warnings
from unittest import mock

import numpy as np
from dlpack_structs import NAME, USED_NAME, Handmade, capsule_name
from fuzz_weights import safetensors_file, safetensors_index

import vmmem
from vmmem.lifetimes import reading
from vmmem.lifetimes.plain_rows import NotPlainError
from vmmem.lifetimes.table import Lifetimes
from vmmem.lifetimes.text import TextFile

WORDS = [
    *vmmem.dtypes.SCALARS,
    *[
        "cpu",
        "cuda",
        "pinned",
        "x",
        ":",
        ",",
        "(",
        ")",
        "[",
        "]",
        "<",
        ">",
        "=",
        "f4",
        "i8",
        "M8",
        "V",
        "S",
        "-",
        "0",
        "1",
        "65535",
    ],
]
NUMBERS = [0, 1, 2, 3, 4, 7, 16, -1, -4, 2**31, 2**32, 2**60, 2**62, 2**63 - 1, -(2**63)]


def as_text(data):
    """High bytes stand for whole words, so that the fuzzer gets past the first check."""
    return "".join(WORDS[byte % len(WORDS)] if byte > 127 else chr(byte) for byte in data[:40])


def dtype(data):
    for text in (as_text(data), data.decode(errors="surrogateescape")):
        with contextlib.suppress(vmmem.Error), warnings.catch_warnings(action="ignore"):
            parsed = vmmem.DataType(text)
            assert vmmem.DataType(str(parsed)) == parsed
            assert vmmem.empty(0, text).dtype == parsed
            assert vmmem.empty(8, parsed).nbytes == parsed.bits * parsed.lanes


def device(data):
    for text in (as_text(data), data.decode(errors="surrogateescape")):
        with contextlib.suppress(vmmem.Error):
            parsed = vmmem.Storage.from_pointer(0, 0, text).device
            assert vmmem.Storage.from_pointer(0, 0, str(parsed)).device == parsed


def dlpack(data):
    fields = struct.unpack("26B", data[:26].ljust(26, b"\0"))
    ndim, has_strides, code, bits, lanes, flags, device_type, device_id, offset, oddity = fields[
        :10
    ]
    numbers = [NUMBERS[byte % len(NUMBERS)] for byte in fields[10:]]
    shape, strides = numbers[: ndim % 9], numbers[8 : 8 + ndim % 9]
    odd = [{"data": None}, {"data": 2**64 - 4}, {"major": 2}, {"ndim": -3}, {"ndim": 2**31 - 1}]
    made = Handmade(
        shape,
        strides if has_strides % 2 else None,
        code=code % 20,
        bits=[8, 32, 16, 4, 64, 1, 6, 128, 0, 255][bits % 10],
        lanes=[1, 1, 2, 3, 0, 65535][lanes % 6],
        flags=flags,
        device_type=[1, 1, 1, 3, 12, 0, -1][device_type % 7],
        device_id=[0, 0, 5, -1][device_id % 4],
        byte_offset=NUMBERS[offset % len(NUMBERS)],
        **(odd[oddity] if 0 < oddity < len(odd) else odd[0] if oddity == 255 else {}),
    )
    try:
        x = vmmem.from_dlpack(made.capsule)
    except vmmem.Error:
        assert (capsule_name(made.capsule), made.deletions) == (NAME, [])
        return
    assert (capsule_name(made.capsule), x.shape) == (USED_NAME, tuple(shape))
    assert repr(x)
    assert 0 <= x.offset <= x.storage.nbytes
    start = x.storage.data_ptr - ctypes.addressof(made.values)
    really_exists = start >= 0 and start + x.storage.nbytes <= ctypes.sizeof(made.values)
    if really_exists and x.nbytes < 2**16 and x.dtype.lanes < 4:
        with contextlib.suppress(vmmem.Error):
            again = vmmem.from_dlpack(x.__dlpack__(max_version=(1, 0)))
            assert again.copyto("cpu").numpy().tobytes() == x.numpy().tobytes()
            assert np.asarray(x).tobytes() == x.numpy().tobytes()
        again = None
    del x
    assert len(made.deletions) == 1


CSV_WORDS = [
    *(b"id", b"lower", b"upper", b"end", b"size", b"alignment", b"offset", b"gaps", b"label"),
    *(b",", b",", b";", b"\n", b"\r", b'"', b"-", b".", b"@", b":", b" ", b"\xff\xfe", b"\0"),
    *(b"'", b"=", b",yes", b",vmmem_escaped"),
    *(b"0", b"1", b"3", b"64", b"000", b"9223372036854775807", b"1152921504606846976"),
    *(b"\na,0,2,5", b"\nb,1,3,64", b"\nc,1,2,7", b"\nd,2,4,3", b",4", b",0", b",3"),
    *(b",1-2", b"@0:1", b",1,f:1:g", b"|#1:2:h", b"%41", b"%ED"),
]
CSV_HEADERS = [
    b"",
    b"id,lower,upper,size",
    b"id,lower,end,size,alignment,offset,label,hint,gaps",
    b"id,lower,upper,size,gaps",
    b"id,lower,upper,size,vmmem_stack,vmmem_frames,vmmem_freed,vmmem_lower_us,"
    b"vmmem_info version=2 start_us=1 missed=0 complete_from=0 ended=1",
]


def refuse_to_split(*_):
    raise NotPlainError


def outcome_of_reading(content, one_by_one):
    """Everything in the table that a file gives, or else the error's message."""
    splitter = refuse_to_split if one_by_one else reading.PlainRows
    with mock.patch.object(reading, "PlainRows", splitter):
        try:
            table = reading.Sheet(TextFile("fuzz.csv", content)).lifetimes()
        except vmmem.InvalidValueError as error:
            return str(error)
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in vars(table).items()}


def csv(data):
    """The first byte chooses a header, whether bytes stand for words, and the packing."""
    mode, body = sum(data[:1]), data[1:]
    if mode & 3:
        body = b"".join(CSV_WORDS[byte % len(CSV_WORDS)] for byte in body)
    content = CSV_HEADERS[(mode >> 2) % len(CSV_HEADERS)] + body
    if mode >= 224:
        content = gzip.compress(content, mtime=0)[: None if mode < 248 else len(body)]
    outcome = outcome_of_reading(content, one_by_one=False)
    assert outcome == outcome_of_reading(content, one_by_one=True)
    if isinstance(outcome, str):
        assert re.match(r"fuzz.csv, line \d+: ", outcome)
        return
    buffers = reading.Sheet(TextFile("fuzz.csv", content)).lifetimes()
    assert list(Lifetimes(map(tuple, buffers))) == list(buffers)
    try:
        plan = vmmem.planning.plan(buffers, time_limit=0)
    except vmmem.InvalidValueError:
        assert (buffers.offset >= 0).sum() > 1  # only fixed offsets can conflict
    else:
        assert plan.size >= plan.lower_bound
        assert len(buffers.gaps) or plan.lower_bound >= buffers.peak_live_bytes


TARGETS = {
    "dtype": dtype,
    "device": device,
    "dlpack": dlpack,
    "csv": csv,
    "safetensors": safetensors_file,
    "index": safetensors_index,
}

if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    target = TARGETS[sys.argv.pop(1)]
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
