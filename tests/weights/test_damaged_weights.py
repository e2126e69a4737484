"""A damaged or lying safetensors file gets a clear error, before any tensor has memory."""

import io
import json
import os
import tracemalloc

import pytest
import safetensors
from support import MIB
from weight_files import descriptors_in, entry, file_bytes, mappings_in

import vmmem
from vmmem.weights.header import read_header

GOOD = entry("F32", [2], 0, 8)
GOOD_TEXT = json.dumps(GOOD).encode()


def with_fields(**fields):
    return file_bytes({"w": GOOD | fields}, bytes(8))


def with_text(text):
    return file_bytes(text.replace(b"GOOD", GOOD_TEXT), bytes(8))


def with_length(length):
    return length.to_bytes(8, "little") + with_fields()[8:]


def with_second(start, end):
    return file_bytes({"v": GOOD, "w": entry("U8", [end - start], start, end)}, bytes(max(end, 8)))


# Each file, and what its message must say.
DAMAGED = [
    (b"", "only 0 bytes"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    (b"PK\3\4\0\0\x08\x08", "torch.save"),
    (b"<!DOCTYPE html>", "web page"),
    (b'{"weight_map": {}}', "must end in .json"),
    (with_length(2**64 - 1), "claims 18,446,744,073,709,551,615 bytes"),
    (with_length(10**8), "claims 100,000,000 bytes, but only 72 follow"),
    (with_length(0), "expected '{' at character 0"),
    (with_length(20), "tensor 'w': its description is not JSON"),
    (with_length(65), "is shorter than its 65 bytes"),
    (with_fields()[:-1], "tensor 'w': it ends at byte 80, but the file has only 79"),
    (with_fields() + b"x", "1 bytes after tensor 'w' belong to no tensor"),
    (with_text(b"[]"), "expected '{'"),
    (with_text(b'\xef\xbb\xbf{"w":GOOD}'), "found '\\ufeff"),
    (with_text(b'{"w":GOOD,}'), "expected a string"),
    (with_text(b'{"w" GOOD}'), "expected ':'"),
    (with_text(b'{"w":GOOD'), "expected ',' or '}'"),
    (with_text(b'{"w":GOOD}x'), "expected the end"),
    (with_text(b'{"w":GOOD}}'), "expected the end"),
    (with_text(b'{"\xff":GOOD}'), "not UTF-8"),
    (file_bytes(b"{}     \xc3"), "not UTF-8"),
    (with_text(b'{"\\ud800":GOOD}'), "'\\ud800' is not valid Unicode"),
    (with_text(b'{"w":' + b"[" * 100_000), "tensor 'w': its description is n"),
    (with_text(b'{"w":{"shape":[' + b"9" * 5000 + b"]}}"), "tensor 'w': its description is not"),
    (with_text(b'{"w":{"dtype":"U8","dtype":"F32"}}'), "tensor 'w': the key 'dtype' appears twice"),
    (with_text(b'{"w":GOOD,"__metadata__":{"a":1}}'), "__metadata__: expected a string"),
    (with_text(b'{"w":3}'), "tensor 'w': its description is not a JSON object"),
    (with_text(b'{"w":{"dtype":"F32"}}'), "tensor 'w': it has no 'shape'"),
    (with_fields(dtype="F128"), "tensor 'w': its dtype 'F128' is unknown"),
    (with_fields(dtype=["F32"]), "tensor 'w': its dtype ['F32'] is unknown"),
    (with_fields(dtype="F64"), "tensor 'w': F64 of shape [2] needs 16 bytes"),
    (with_fields(dtype="F4", shape=[17]), "tensor 'w': its 17 values of F4 do not fill"),
    (with_fields(shape=[1]), "tensor 'w': F32 of shape [1] needs 4 bytes"),
    (with_fields(shape=[2**62 + 2]), "tensor 'w': its shape [4611686018427387906] is too large"),
    (with_fields(shape=[2**40], data_offsets=[0, 2**42]), "tensor 'w': it ends at byte 4,398"),
    *[
        (with_fields(shape=shape), f"tensor 'w': its shape {shape} is not a list of sizes")
        for shape in (2, None, [-1, -2], [True, 2], [2.0], ["2"], [2**64])
    ],
    *[
        (with_fields(data_offsets=offsets), f"tensor 'w': its data_offsets {offsets} are not")
        for offsets in (
            8,
            [8],
            [0, 8, 8],
            [8, 0],
            [-8, 0],
            [False, 8],
            [0, 8.0],
            [2**64, 2**64 + 8],
        )
    ],
    (file_bytes({"w": entry("U8", [1], 1, 2)}, b"ab"), "gap of 1 bytes between the header and it"),
    (with_second(9, 10), "tensor 'w': there is a gap of 1 bytes between tensor 'v'"),
    (with_second(7, 9), "tensor 'w': it overlaps tensor 'v'"),
    (with_second(0, 8), "tensor 'w': it overlaps tensor 'v'"),
    (with_second(4, 4), "tensor 'w': it overlaps tensor 'v'"),
    (file_bytes({"\x1b[2J{0}%s\n": 1}), "tensor '\\x1b[2J{0}%s\\n': its"),
    (file_bytes({"w" * MIB: GOOD}), "www...www"),
]
ACCEPTED_BY_THE_LIBRARY = [
    (with_text(b'{"w":GOOD,"\\u0077":GOOD}'), "tensor 'w': it appears twice"),
    (with_fields(shape=[1] * 64 + [2]), "tensor 'w': it has 65 dimensions"),
    (file_bytes({"w": entry("F32", [0, 2**61], 0, 0)}), "tensor 'w': its shape [0, 2305843009"),
    (with_fields(note="x" * 4096), "tensor 'w': its description is not JSON of at most 4,096"),
]


def message_for(path):
    allocator = vmmem.NaiveAllocator("cpu")
    with pytest.raises(vmmem.InvalidValueError) as caught:
        vmmem.load_safetensors(path, allocator=allocator)
    assert allocator.stats().allocs == descriptors_in(path.parent) == 0
    message = str(caught.value)
    assert message.startswith(f"cannot load {str(path)!r}: ")
    assert message.isprintable()
    assert len(message) < 600
    return message


def library_accepts(content):
    try:
        safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return False
    return True


@pytest.mark.parametrize(
    ("cases", "accepted"), [(DAMAGED, False), (ACCEPTED_BY_THE_LIBRARY, True)], ids=["both", "ours"]
)
def test_the_message_says_what_is_wrong(tmp_path, cases, accepted):
    path = tmp_path / "model\n{0}.safetensors"
    for content, expected in cases:
        path.write_bytes(content)
        assert expected in message_for(path)
        assert library_accepts(content) == accepted, expected
    assert mappings_in(tmp_path) == 0


def test_every_truncation_is_noticed(tmp_path):
    path, content = tmp_path / "model", with_second(8, 12)
    path.write_bytes(content)
    assert list(vmmem.load_safetensors(path)) == ["v", "w"]
    for size in reversed(range(8, len(content))):
        os.truncate(path, size)
        assert "truncated" in message_for(path)


def peak_bytes_to_refuse(path):
    message_for(path)  # so that imports are not counted
    tracemalloc.start()
    try:
        message_for(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_header_s_false_length_is_not_allocated(tmp_path):
    (path := tmp_path / "model").write_bytes(with_length(10**8))
    os.truncate(path, 2 * 10**8)
    assert peak_bytes_to_refuse(path) < MIB


def test_a_header_of_many_small_objects_is_not_parsed_whole(tmp_path):
    (path := tmp_path / "model").write_bytes(file_bytes(b'{"w":[' + b"{}," * MIB + b"{}]}"))
    assert peak_bytes_to_refuse(path) < 3 * path.stat().st_size


def test_a_header_that_is_read_in_short_pieces():
    content = file_bytes(b'{"\xc3\xa9":' + GOOD_TEXT + b"}", bytes(8))
    file = io.BytesIO(content)
    assert [tensor.name for tensor in read_header(lambda _: file.read(1), len(content))] == ["é"]
    with pytest.raises(ValueError, match="shrank"):
        read_header(io.BytesIO(content[:20]).read, len(content))
