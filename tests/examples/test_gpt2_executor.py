"""The example's model, caches and scheduler, in this process."""

import numpy as np
import pytest
from gpt2_executor import compare_allocators, compare_caches, workloads
from gpt2_executor.caches import GrowingCache
from gpt2_executor.checkpoints import write_seeded
from gpt2_executor.compare_caches import CACHES, MeasuredScheduler, scheduler_for
from gpt2_executor.memory import Memory
from gpt2_executor.model import GPT2, VOCABULARY_SLICE, Config
from gpt2_executor.workloads import Request
from safetensors.numpy import load_file
from support import KIB, MIB

# A token takes 16 KiB, so 126 fit a page, and a full-length cache takes 3 MiB. Under the limit all
# three prompts fit, but not their replies, during which each cache needs a second page.
CONFIG = Config(vocab_size=VOCABULARY_SLICE + 999, n_positions=192, n_embd=128, n_layer=16)
TOKEN_BYTES = 16 * KIB
LIMIT = 6 * MIB
REQUESTS = [Request(list(range(length, 2 * length)), 6) for length in (123, 124, 125)]
SHORT = [Request([5], 4), Request([3, 1, 4, 1, 5], 3), Request([2, 7], 1)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # With large weights, each token depends strongly on those before it.
    return write_seeded(CONFIG, tmp_path_factory.mktemp("model"), spread=0.3)


class WatchedGPT2(GPT2):
    """Keeps the bits of every state that a token was chosen from."""

    def __init__(self, checkpoint):
        super().__init__(CONFIG, checkpoint.load_weights(), Memory("numpy").empty)
        self.states = set()

    def likeliest_tokens(self, states):
        self.states |= {state.tobytes() for state in states}
        return super().likeliest_tokens(states)


@pytest.fixture
def model(checkpoint):
    return WatchedGPT2(checkpoint)


@pytest.fixture(scope="module")
def served_alone(checkpoint):
    model = WatchedGPT2(checkpoint)
    replies = [compare_allocators.generate(model, Memory("numpy"), r) for r in REQUESTS]
    return replies, model.states


@pytest.mark.parametrize(
    ("kind", "most_at_once", "evictions"),
    [("full-length", 2, 0), ("concatenated", 3, 1), ("growing", 3, 2)],
)
def test_neighbours_and_evictions_change_no_bit(model, served_alone, kind, most_at_once, evictions):
    scheduler = scheduler_for(kind, model, LIMIT)
    replies, at_once = scheduler.serve(REQUESTS)
    assert (replies, model.states) == served_alone
    assert (max(at_once), scheduler.evictions) == (most_at_once, evictions)
    assert (scheduler.copied_bytes > 0) == (kind == "concatenated")


def test_copies_are_counted_to_the_byte(model):
    scheduler = scheduler_for("concatenated", model, LIMIT)
    scheduler.serve(SHORT)
    assert scheduler.copied_bytes == ((1 + 2 + 3) + (5 + 6)) * TOKEN_BYTES


def test_every_cache_is_freed_when_its_conversation_ends(model, pool):
    MeasuredScheduler(model, lambda: GrowingCache(CONFIG, pool)).serve(SHORT)
    stats = pool.stats()
    assert (stats.allocs, stats.live_blocks) == (len(SHORT), 0)


@pytest.mark.parametrize("kind", CACHES)
def test_a_conversation_that_outgrows_the_limit_is_an_error(checkpoint, kind):
    with pytest.raises(MemoryError, match=f"--limit is too small for one {kind} cache"):
        compare_caches.serve(kind, checkpoint, REQUESTS[-1:], 2 * MIB)


def test_different_text_is_an_error(checkpoint, monkeypatch):
    def serve(function, kind, *arguments):
        return compare_caches.Result([[1], [2, int(kind == "growing")]], [1], *[0] * 6)

    monkeypatch.setattr(compare_caches, "in_fresh_process", serve)
    with pytest.raises(SystemExit, match="outputs differ"):
        compare_caches.compare_caches(CACHES, checkpoint, SHORT, LIMIT, str)


def test_the_cache_gives_what_recomputing_gives(model):
    memory, tokens = Memory("naive"), [3, 1, 4]
    before = memory.allocator.stats().live_blocks
    for _ in range(8):
        tokens += compare_allocators.generate(model, memory, Request(tokens, 1))
    assert compare_allocators.generate(model, memory, Request(tokens[:3], 8)) == tokens[3:]
    assert len(set(tokens[3:])) > 2
    assert memory.allocator.stats().live_blocks == before


def test_tokens_are_chosen_from_every_slice_of_the_vocabulary(model):
    tokens = [0, VOCABULARY_SLICE - 1, VOCABULARY_SLICE, CONFIG.vocab_size - 1]
    assert model.likeliest_tokens(list(model.weights["wte.weight"][tokens])) == tokens


def test_planned_allocates_only_each_request_s_cache(checkpoint):
    planned, pooled = (
        compare_allocators.serve(kind, checkpoint, SHORT) for kind in ("planned", "pooled")
    )
    assert planned.replies == pooled.replies
    assert planned.allocations == len(SHORT) < pooled.allocations


def test_the_seeded_file_is_what_the_safetensors_library_reads(checkpoint, model):
    expected = load_file(checkpoint.weights_file)
    assert expected.keys() == model.weights.keys()
    assert all(np.array_equal(expected[name], x) for name, x in model.weights.items())


def test_conversations_keep_to_their_lengths():
    requests = workloads.conversations([7, 8, 9], 50, 2, 5)
    assert {len(prompt) + reply_length for prompt, reply_length in requests} == {2, 3, 4, 5}
    assert all(prompt and reply_length > 0 for prompt, reply_length in requests)
