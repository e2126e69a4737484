"""The model and its kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .memory import Shape, Tensor

# The embeddings of this many tokens are few enough to stay in the processor's cache.
VOCABULARY_SLICE = 4096


@dataclass(frozen=True)
class Config:
    vocab_size: int = 4096
    n_positions: int = 512
    n_embd: int = 256
    n_head: int = 8
    n_layer: int = 4
    layer_norm_epsilon: float = 1e-5

    def token_shape(self) -> Shape:
        """The shape of what one token adds to a cache: its keys and values, for every layer."""
        return self.n_layer, 2, self.n_head, self.n_embd // self.n_head

    def weight_shapes(self) -> dict[str, Shape]:
        width = self.n_embd
        block: dict[str, Shape] = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }
        layers = {f"h.{i}.{name}": s for i in range(self.n_layer) for name, s in block.items()}
        shapes: dict[str, Shape] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
        }
        for name, shape in (layers | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes


class Piece(NamedTuple):
    """Consecutive tokens of one conversation, which go through the model together."""

    tokens: list[int]
    start: int
    cache: Sequence[Tensor]  # for each layer: (keys or values, head, token, head's width)


class GPT2:
    """Each kernel writes into a tensor from `empty`, which is freed when its last user returns."""

    def __init__(
        self, config: Config, weights: dict[str, Tensor], empty: Callable[..., Tensor]
    ) -> None:
        self.config, self.weights, self.empty = config, weights, empty

    def linear(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        out = self.empty(len(x), weight.shape[1])
        np.matmul(x, weight, out=out)
        out += self.weights[f"{name}.bias"]
        return out

    def layer_norm(self, x: Tensor, name: str) -> Tensor:
        out = self.empty(*x.shape)
        np.subtract(x, x.mean(axis=1, keepdims=True), out=out)
        variance = np.einsum("ij,ij->i", out, out)[:, None] / x.shape[1]
        out /= np.sqrt(variance + self.config.layer_norm_epsilon)
        out *= self.weights[f"{name}.weight"]
        out += self.weights[f"{name}.bias"]
        return out

    def gelu(self, x: Tensor) -> Tensor:
        out = self.empty(*x.shape)
        np.multiply(x, x, out=out)
        out *= 0.044715
        out += 1
        out *= x
        out *= math.sqrt(2 / math.pi)
        np.tanh(out, out=out)
        out += 1
        out *= x
        out *= 0.5
        return out

    def attention(self, qkv: Tensor, cache: Tensor, start: int) -> Tensor:
        count, heads, end = len(qkv), self.config.n_head, start + len(qkv)
        by_head = qkv.reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
        cache[:, :, start:end] = by_head[1:]
        queries, keys, values = by_head[0], cache[0, :, :end], cache[1, :, :end]

        scores = self.empty(heads, count, end)
        np.matmul(queries, keys.swapaxes(1, 2), out=scores)
        scores /= math.sqrt(keys.shape[2])
        for row in range(count - 1):
            scores[:, row, start + row + 1 :] = -np.inf
        scores -= scores.max(axis=2, keepdims=True)
        np.exp(scores, out=scores)
        scores /= scores.sum(axis=2, keepdims=True)

        out = self.empty(count, self.config.n_embd)
        np.matmul(scores, values, out=out.reshape(count, heads, -1).swapaxes(0, 1))
        return out

    def embed(self, piece: Piece) -> Tensor:
        x = self.empty(len(piece.tokens), self.config.n_embd)
        np.take(self.weights["wte.weight"], piece.tokens, axis=0, out=x, mode="clip")
        x += self.weights["wpe.weight"][piece.start : piece.start + len(x)]
        return x

    def forward(self, pieces: list[Piece]) -> list[Tensor]:
        """Fill the pieces' caches, and return the state of each piece's last token.

        The pieces take turns at each part of a layer, so its weights are fetched from memory once
        for all of them. But no two share a matrix product. BLAS rounds a row differently when the
        number of rows changes, and a conversation's text would then depend on its neighbours.
        """
        states = [self.embed(piece) for piece in pieces]
        for layer in range(self.config.n_layer):
            name = f"h.{layer}"
            for x, (_, start, cache) in zip(states, pieces, strict=True):
                h = self.linear(self.layer_norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
                x += self.linear(self.attention(h, cache[layer], start), f"{name}.attn.c_proj")
            for x in states:
                h = self.linear(self.layer_norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
                x += self.linear(self.gelu(h), f"{name}.mlp.c_proj")
        return [self.layer_norm(x[-1:], "ln_f")[0] for x in states]

    def likeliest_tokens(self, states: list[Tensor]) -> list[int]:
        logits = self.empty(len(states), self.config.vocab_size)
        for first in range(0, self.config.vocab_size, VOCABULARY_SLICE):
            part = slice(first, first + VOCABULARY_SLICE)
            for state, row in zip(states, logits, strict=True):
                np.matmul(self.weights["wte.weight"][part], state, out=row[part])
        return [int(row.argmax()) for row in logits]

    def next_token(self, piece: Piece) -> int:
        return self.likeliest_tokens(self.forward([piece]))[0]
