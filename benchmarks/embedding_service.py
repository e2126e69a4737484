"""A web service that embeds texts with MiniLM in ONNX Runtime. service_load.py starts it.

MODEL_FILE and TOKENIZER_FILE say where the model is. ONNX_ARENA=off turns off ONNX Runtime's arena.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from allocator_checks import require_whole_process
from fastapi import FastAPI
from tokenizers import Tokenizer


def load_tokenizer() -> Any:
    settings = json.loads(Path(os.environ["TOKENIZER_FILE"]).read_bytes())
    # As published, it pads or cuts every text to 128 tokens. The model takes up to 512.
    loaded = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0 on


tokenizer = load_tokenizer()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
options.enable_cpu_mem_arena = os.environ.get("ONNX_ARENA") != "off"
session = onnxruntime.InferenceSession(os.environ["MODEL_FILE"], options, ["CPUExecutionProvider"])


def embed(texts: list[str]) -> Any:
    rows = [tokenizer.encode(text).ids for text in texts]
    longest = max(map(len, rows))
    ids = np.array([row + [0] * (longest - len(row)) for row in rows])
    mask = np.sign(ids)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(None, inputs)
    return tokens.mean(axis=1, where=mask[:, :, None] == 1).tolist()


app = FastAPI()
app.add_api_route("/embed", embed, methods=["POST"])

# These two are for the benchmark alone.
app.add_api_route("/pid", lambda: os.getpid(), methods=["POST"])
app.add_api_route("/require", require_whole_process, methods=["POST"])
