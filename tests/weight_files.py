"""Writes safetensors files, good and bad, for the tests of loading them."""

import json
import os
from pathlib import Path

import numpy as np


def entry(code, shape, start, end):
    return {"dtype": code, "shape": shape, "data_offsets": [start, end]}


def file_bytes(header, payload=b"", misalignment=0):
    """`header` is JSON's bytes, or an object. The payload begins that far past a multiple of 8."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * ((misalignment - len(text)) % 8)
    return len(text).to_bytes(8, "little") + text + payload


def random_tensor(code, shape, nbytes):
    return code, tuple(shape), np.random.default_rng(nbytes).bytes(nbytes)


def save(path, tensors, misalignment=0):
    """`tensors` maps each name to the format's name for a dtype, a shape, and the bytes."""
    header, start = {}, 0
    for name, (code, shape, data) in tensors.items():
        header[name] = entry(code, shape, start, start + len(data))
        start += len(data)
    path.write_bytes(file_bytes(header, b"".join(t[2] for t in tensors.values()), misalignment))
    return path


def save_index(folder, weight_map):
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return path


def save_sharded(folder, tensors):
    """With a shard for each tensor."""
    weight_map = {name: f"{index:05}.safetensors" for index, name in enumerate(tensors)}
    for name, shard in weight_map.items():
        save(folder / shard, {name: tensors[name]})
    return save_index(folder, weight_map)


def assert_loaded(arrays, tensors):
    found = [(n, x.shape, x.view(x.nbytes, "uint8").numpy().tobytes()) for n, x in arrays.items()]
    assert found == [(name, shape, data) for name, (_, shape, data) in tensors.items()]


def mappings_in(folder):
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def descriptors_in(folder):
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return sum(
        os.readlink(link).startswith(f"{folder}/") for link in links if os.path.lexists(link)
    )
