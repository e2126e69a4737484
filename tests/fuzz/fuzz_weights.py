"""Fuzz targets for the readers of safetensors files and of their indexes.

Random bytes would never get past the first check, so most inputs describe a good file and then
some edits to it.
"""

import json
import math
import os
import re

import safetensors
from support import libc

import vmmem
from vmmem.weights.header import DTYPES
from vmmem.weights.shards import parse_index

CODES = list(DTYPES)
SHAPES = [[], [0], [1], [4], [2, 2], [3, 4], [2, 0, 3], [1, 1, 8]]
JSON_WORDS = [
    *(b"{", b"}", b"[", b"]", b",", b":", b'"', b" ", b"\n", b"\\", b"\0", b"\x1b", b"\xff"),
    *(b"null", b"true", b"NaN", b"1.0", b"1e1", b"-1", b"-0", b"00", b"{}", b"[]", b'""'),
    *(b"[" * 1100, b'{"a":' * 1100, b"9" * 4400, b"1," * 64, b'"\\ud800"', b'"\\u001b"'),
    *('"é"'.encode(), b'"\\u00e9"', b"\xef\xbb\xbf", b'"t0"', b'"t1"', b'"other":1,', b""),
]
HEADER_WORDS = [
    *JSON_WORDS,
    *(b'"dtype"', b'"shape"', b'"data_offsets"', b'"__metadata__"', b'"f32"', b"0,", b",0"),
    *(b'"%s"' % code.encode() for code in CODES),
    *(b"%d" % size for size in (0, 1, 2, 3, 4, 8, 16, 2**32, 2**61, 2**63 - 1, 2**63, 2**64)),
]
INDEX_WORDS = [*JSON_WORDS, b'"weight_map"', b"..", b".", b"/", b"\\u002e", b"\\/", b"\\u0000"]

# vmmem refuses these on purpose, though the safetensors library accepts them.
STRICTER = "appears twice|dimensions, and|too large|not a list of sizes|not a JSON object|at most 4"
# The library's JSON parser refuses these even where, as in an unknown field, they mean nothing.
HARMLESS = rb"NaN|Infinity|-0|\\u[dD]|\d{309}|[eE]\+?\d{3}|\[{100}"


def edited(text, edits, words):
    """Each three bytes of `edits` choose a token, a word, and whether that replaces the token."""
    tokens = re.findall(rb'"\w*"|\w+|.', text.encode())
    for position, word, inserts in zip(*[iter(edits)] * 3, strict=False):
        index = position % len(tokens)
        tokens[index : index + 1 - inserts % 2] = [words[word % len(words)]]
    return b"".join(tokens)


def file_from(data):
    mode, count, *rest = data.ljust(2, b"\0")
    if mode >= 240:
        return bytes(rest)
    count %= 4
    header, size = {"__metadata__": {"format": "pt"}} if mode & 1 else {}, 0
    for index, choice in enumerate(rest[:count]):
        code, shape = CODES[choice % len(CODES)], SHAPES[choice // len(CODES) % len(SHAPES)]
        end = size + math.prod(shape) * vmmem.DataType(DTYPES[code]).bits // 8
        header[f"t{index}"] = {"dtype": code, "shape": shape, "data_offsets": [size, end]}
        size = end
    text = edited(json.dumps(header, separators=",:"), rest[count:], HEADER_WORDS)
    if mode >= 224:
        text = bytes(rest)
    length_error, size_error = ([0, 0, 0, 0, 0, 0, 1, -1][mode >> shift & 7] for shift in (1, 4))
    payload = bytes(index % 255 + 1 for index in range(size + size_error))
    return max(len(text) + length_error, 0).to_bytes(8, "little") + text + payload


def read_with_library(content):
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return None
    return {name: (DTYPES[t["dtype"]], tuple(t["shape"]), t["data"]) for name, t in tensors}


def safetensors_file(data):
    """vmmem must agree with the safetensors library, on the verdict and on every byte."""
    content = file_from(data)
    expected = read_with_library(content)
    # conda-forge's Pythons have no os.memfd_create.
    with open(libc.memfd_create(b"fuzz", 0), "wb", buffering=0) as file:
        file.write(content)
        path = f"/proc/self/fd/{file.fileno()}"
        try:
            loaded = vmmem.load_safetensors(path)
        except vmmem.InvalidValueError as error:
            loaded, message = None, str(error)
    if loaded is None:
        assert message.startswith(f"cannot load '{path}': ")
        assert message.isprintable()
        assert len(message) < 4000
        if expected is not None:
            # Of two tensors with one name, the library does not check the first.
            repeats_a_name = content.count(b'"data_offsets"') > len(expected)
            assert repeats_a_name or re.search(STRICTER, message), (content, message)
        return
    found = {n: (x.dtype, x.shape, bytes(x.view(x.nbytes, "uint8"))) for n, x in loaded.items()}
    assert found == expected or (expected is None and re.search(HARMLESS, content)), content


def safetensors_index(data):
    good = '{"metadata":{"total_size":8},"weight_map":{"t0":"a.st","t1":"in/b.st"}}'
    content = data[1:] if sum(data[:1]) >= 240 else edited(good, data[1:], INDEX_WORDS)
    try:
        shards = parse_index(content)
    except ValueError as error:
        message = str(error)
    else:
        assert shards.keys() == json.loads(content)["weight_map"].keys()
        for name in shards.values():
            assert b"\0" not in os.fsencode(name)
            assert os.path.commonpath(["/in", os.path.abspath(os.path.join("/in", name))]) == "/in"
        return
    assert message.isprintable()
