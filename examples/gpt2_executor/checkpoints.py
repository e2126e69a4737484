"""Models on disk: a seeded one that needs no download, or a published one."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vmmem

from .memory import Tensor
from .model import Config


class Checkpoint(NamedTuple):
    config: Config
    weights_file: Path

    def load_weights(self) -> dict[str, Tensor]:
        # Tensors that the file misaligns are copied. An allocator of their own keeps those copies
        # out of the figures of the allocators that are being compared.
        tensors = vmmem.load_safetensors(self.weights_file, allocator=vmmem.PooledAllocator("cpu"))
        tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
        shapes = self.config.weight_shapes()
        for name, shape in shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise ValueError(f"{self.weights_file.name} has no tensor {name} of shape {shape}")
        return {name: np.asarray(tensors[name], np.float32) for name in shapes}


class Vocabulary(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def write_seeded(config: Config, folder: Path, spread: float = 0.05) -> Checkpoint:
    """Write random weights, with `spread` as their standard deviation, as a safetensors file."""
    shapes, header, end = config.weight_shapes(), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)  # so that the tensors are aligned, and can be mapped
    path, random = folder / "model.safetensors", np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            is_gain = "ln_" in name and name.endswith("weight")
            file.write((random.standard_normal(shape, np.float32) * spread + is_gain).tobytes())
    return Checkpoint(config, path)


def find_pretrained(name_or_folder: str) -> tuple[Checkpoint, Vocabulary]:
    from tokenizers import Tokenizer

    folder = Path(name_or_folder)
    if not folder.is_dir():
        if name_or_folder.startswith(("/", ".", "~")):
            raise ValueError("there is no such folder")
        from huggingface_hub import hf_hub_download

        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            folder = Path(hf_hub_download(name_or_folder, file)).parent
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if settings.get("model_type") != "gpt2":
        raise ValueError(f"its model_type is {settings.get('model_type')!r}, not 'gpt2'")
    config = Config(**{name: settings[name] for name in Config.__dataclass_fields__})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()

    def encode(text: str) -> list[int]:
        if not (tokens := list(tokenizer.encode(text).ids)):
            raise ValueError("its tokenizer finds no token in the prompt")
        return tokens

    return Checkpoint(config, folder / "model.safetensors"), Vocabulary(encode, tokenizer.decode)
