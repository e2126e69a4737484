import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ROOT, run

SCRIPT = ROOT / "examples/gpt2.py"
SETTINGS = {"vocab_size": 8, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2}


@pytest.fixture(scope="module")
def gpt2():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture
def folder(gpt2, tmp_path):
    job = gpt2["Job"](gpt2["Config"](**SETTINGS), None, [], 0)
    weights = {f"transformer.{name}": values for name, values in gpt2["read_weights"](job)}
    save_file(weights, tmp_path / "model.safetensors")
    settings = SETTINGS | {"model_type": "gpt2", "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {letter: index for index, letter in enumerate("abcdefgh")}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def continuations(*arguments):
    output = run(sys.executable, SCRIPT, *arguments).stdout
    return dict(re.findall(r"^(\w+) continues: '(.*)'$", output, re.MULTILINE))


def test_the_demo_compares_the_allocators():
    results = continuations("--requests", 2, "--tokens", 3)
    assert list(results) == ["pooled", "planned", "naive", "numpy"]
    assert len(set(results.values())) == 1


def test_planned_allocates_only_each_request_s_cache(gpt2):
    config = gpt2["Config"](vocab_size=64, n_positions=32, n_embd=32, n_head=4, n_layer=2)
    job = gpt2["Job"](config, None, [[5], [3, 1, 4, 1, 5, 9, 2, 6], [2, 7]], 20)
    planned, pooled = (gpt2["serve"](kind, job) for kind in ("planned", "pooled"))
    assert planned.outputs == pooled.outputs
    assert planned.allocations == 3 < pooled.allocations


def test_the_cache_gives_what_recomputing_gives(gpt2):
    config = gpt2["Config"](vocab_size=64, n_positions=32, n_embd=32, n_head=4, n_layer=2)
    memory = gpt2["Memory"]("naive")
    before = memory.allocator.stats().live_blocks
    model = gpt2["GPT2"](config, memory)
    random = np.random.default_rng(0)
    for name, weight in model.weights.items():
        weight[...] = random.standard_normal(weight.shape) * (0.01 if "bias" in name else 0.4)
    tokens = [3, 1, 4]
    for _ in range(12):
        tokens += model.generate(tokens, 1)
    assert model.generate(tokens[:3], 12) == tokens[3:]
    assert len(set(tokens[3:])) > 2
    assert memory.allocator.stats().live_blocks == before + 1


def test_a_model_folder(folder):
    result = continuations(
        "--model", folder, "--prompt", "abc", "--tokens", 4, "--allocator", "naive"
    )
    assert re.fullmatch("[a-h]{4}", result["naive"])


@pytest.mark.parametrize(
    ("damaged", "tokens", "message"),
    [
        ("model.safetensors", 4, "cannot run the model"),
        ("config.json", 4, "model_type"),
        (None, 14, "17 tokens; 16 fit"),
    ],
)
def test_bad_input_gets_a_message(folder, damaged, tokens, message):
    if damaged:
        (folder / damaged).write_text("{}")
    arguments = ["--model", folder, "--prompt", "abc", "--tokens", str(tokens)]
    result = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.peers
def test_distilgpt2_continues_as_transformers_does():
    results = continuations(
        "--model", "distilbert/distilgpt2", "--prompt", "The memory manager keeps"
    )
    expected = " track of the memory and the memory."
    assert results == dict.fromkeys(["pooled", "planned", "naive", "numpy"], expected)
