"""Seeded requests for the executor to serve."""

from typing import NamedTuple

import numpy as np

from .model import Config

# A published model's prompts are cut from this text.
STORY = """The ferry left the island at six, as it had done every morning for forty years. On board
were a teacher, two farmers with a crate of hens, and a woman whom nobody had seen before. She
stood at the rail and wrote in a small red book. When the fog came down, the captain slowed the
engine and asked everyone to listen for the bell on the harbour wall. They heard gulls, and water,
and then a second engine, very close. The woman shut her book and said that she knew the boat. It
had belonged to her father, who had sold it in the winter of the great storm, and she had spent
three years looking for it. The teacher asked why. She said that it was a long story, but that
they seemed to have time, and one of the farmers went below to make tea.
"""


class Request(NamedTuple):
    prompt: list[int]
    reply_length: int  # stands for the end of the text, so no cache is told of it in advance


def random_prompts(config: Config, count: int, reply_length: int) -> list[Request]:
    """Prompts of any length that leaves room for the reply."""
    random = np.random.default_rng(1)
    lengths = random.integers(1, max(config.n_positions - reply_length, 1), count, endpoint=True)
    prompts = [random.integers(config.vocab_size, size=length).tolist() for length in lengths]
    return [Request(prompt, reply_length) for prompt in prompts]


def conversations(text: list[int], count: int, shortest: int, longest: int) -> list[Request]:
    """Each ends at a random length. A random share of that is its prompt, cut from `text`."""
    random, requests = np.random.default_rng(1), []
    for _ in range(count):
        length = int(random.integers(shortest, longest, endpoint=True))
        positions = random.integers(len(text)) + np.arange(random.integers(1, length))
        prompt = [text[position % len(text)] for position in positions]
        requests.append(Request(prompt, length - len(prompt)))
    return requests
