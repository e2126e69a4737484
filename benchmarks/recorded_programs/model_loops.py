"""Times a PyTorch loop, once warm. It prints the seconds, and which profiler is loaded."""

import json
import sys
import time
from collections.abc import Callable

import torch


def training(model: torch.nn.Module, batch: torch.Tensor, steps: int) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters())

    def loop() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()

    return loop


def transformer() -> Callable[[], object]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return training(torch.nn.TransformerEncoder(layer, 2), torch.randn(8, 128, 128), 20)


def tiny_layers() -> Callable[[], object]:
    """The hard case for a recorder: many tensors, and almost no arithmetic."""
    layers = [part for _ in range(8) for part in (torch.nn.Linear(32, 32), torch.nn.GELU())]
    return training(torch.nn.Sequential(*layers), torch.randn(16, 32), 500)


def generate() -> Callable[[], object]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.arange(100, 116)[None]
    return lambda: model.generate(prompt, min_new_tokens=48, max_new_tokens=48, do_sample=False)


LOOPS = {"transformer": transformer, "tiny layers": tiny_layers, "generate": generate}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loop = LOOPS[sys.argv[1]]()
    loop()
    start = time.perf_counter()
    loop()
    print(json.dumps({"seconds": time.perf_counter() - start, "memray": "memray" in sys.modules}))
