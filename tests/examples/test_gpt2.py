"""The example's command line."""

import json
import re
import sys

import gpt2
import pytest
from gpt2_executor.checkpoints import write_seeded
from gpt2_executor.model import Config
from safetensors.numpy import load_file, save_file
from support import ROOT, run

SCRIPT = ROOT / "examples/gpt2.py"
SETTINGS = {"vocab_size": 8, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2}


@pytest.fixture
def folder(tmp_path):
    path = write_seeded(Config(**SETTINGS), tmp_path).weights_file
    save_file({f"transformer.{name}": x.copy() for name, x in load_file(path).items()}, path)
    settings = SETTINGS | {"model_type": "gpt2", "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    vocabulary = {letter: index for index, letter in enumerate("abcdefgh")}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


@pytest.fixture
def main(monkeypatch, capsys):
    """Runs the program without its fresh processes, which take most of its time."""

    def call(function, *arguments):
        return function(*arguments)

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpt2.py", *map(str, arguments)])
        gpt2.main()
        return capsys.readouterr().out

    for module in ("compare_allocators", "compare_caches"):
        monkeypatch.setattr(f"gpt2_executor.{module}.in_fresh_process", call)
    return main


def continuations(output):
    return dict(re.findall(r"^([\w-]+) continues: '(.*)'$", output, re.MULTILINE))


def cache_rows(output):
    """For each kind of cache: the most conversations at once, evictions, and bytes copied."""
    rows = re.findall(r"^([a-z-]+) +(\d+) +[\d.]+ +(\d+) +([\d,]+) ", output, re.MULTILINE)
    return {kind: [int(cell.replace(",", "")) for cell in cells] for kind, *cells in rows}


def test_the_demo_compares_the_caches():
    output = run(sys.executable, SCRIPT, "--conversations", 4, "--lengths", 4, 4).stdout
    rows = cache_rows(output)
    assert rows.pop("concatenated")[2] > 0
    assert rows == {"full-length": [3, 0, 0], "growing": [4, 0, 0]}
    assert "are the same with each cache" in output


def test_an_option_for_single_requests_compares_the_allocators(main):
    results = continuations(main("--requests", 1, "--tokens", 3))
    assert list(results) == ["pooled", "planned", "naive", "numpy"]
    assert len(set(results.values())) == 1


def test_a_model_folder(main, folder):
    output = main("--model", folder, "--prompt", "abc", "--tokens", 4, "--allocator", "naive")
    assert re.fullmatch("[a-h]{4}", continuations(output)["naive"])
    output = main("--model", folder, "--lengths", 9, 16, "--cache", "growing", "--limit", "4MiB")
    assert cache_rows(output) == {"growing": [2, 0, 0]}


@pytest.mark.parametrize(
    ("damaged", "arguments", "message"),
    [
        ("model.safetensors", "--prompt abc", "cannot run the model"),
        ("model.safetensors", "--lengths 2 9", "cannot run the model"),
        ("config.json", "--prompt abc", "model_type"),
        (None, "--prompt abc --tokens 14", "17 tokens; 16 fit"),
        (None, "--prompt xyz", "no token"),
        (None, "--tokens 4", "--model and a non-empty --prompt go together"),
        (None, "--lengths 2 17", "17 tokens; 16 fit"),
        (None, "--lengths 9 8", "MIN <= MAX"),
        (None, "--conversations 0", "at least 1"),
        (None, "--limit much", "invalid size"),
        (None, "--limit auto", "invalid size"),
        (None, "--lengths 2 9 --limit 1KiB", "too small for one full-length cache"),
        (None, "--prompt abc --limit 1GiB", "--prompt and --limit do not go together"),
    ],
)
def test_bad_input_gets_a_message(main, capsys, folder, damaged, arguments, message):
    if damaged:
        (folder / damaged).write_text("{}")
    with pytest.raises(SystemExit) as stopped:
        main("--model", folder, *arguments.split())
    assert stopped.value.code
    assert message in f"{stopped.value.code} {capsys.readouterr().err}"


@pytest.mark.peers
def test_distilgpt2_continues_as_transformers_does():
    arguments = "--model", "distilbert/distilgpt2", "--prompt", "The memory manager keeps"
    results = continuations(run(sys.executable, SCRIPT, *arguments).stdout)
    expected = " track of the memory and the memory."
    assert results == dict.fromkeys(["pooled", "planned", "naive", "numpy"], expected)


@pytest.mark.peers
def test_distilgpt2_gives_the_same_text_with_each_cache(main):
    output = main("--model", "distilbert/distilgpt2", "--conversations", 6, "--lengths", 4, 8)
    assert [row[0] for row in cache_rows(output).values()] == [2, 6, 6]
    assert "are the same with each cache" in output
