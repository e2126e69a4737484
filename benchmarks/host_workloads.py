"""Runs one host library with one allocator, for bench_hosts.py.

Usage: host_workloads.py WORK ALLOCATOR. For each line of input, it does the work once and prints
the seconds taken, the peak growth of RSS so far, and a checksum of the results.
"""

import ctypes
import importlib
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import vmmem

Pass = Callable[[int], Iterator[Any]]
"""Yields the results of one pass. Only NumPy's uses the argument: an operand's bytes."""


def install(host: str, allocator: str) -> Any:
    if allocator != "vmmem":
        return None
    return importlib.import_module(f"vmmem.integrations.{host}").install()


def token_batches() -> list[Any]:
    random = np.random.default_rng(2)
    shapes = zip(random.integers(1, 17, 12), random.integers(8, 385, 12), strict=True)
    return [random.integers(1000, 30000, shape) for shape in [(1, 8), *shapes]]


def image_batches() -> list[Any]:
    random = np.random.default_rng(3)
    shapes = zip(random.integers(1, 5, 10), random.integers(160, 449, 10), strict=True)
    return [random.random((n, 3, side, side), np.float32) for n, side in [(1, 32), *shapes]]


def pass_over(inputs: list[Any], infer: Callable[[Any], Any]) -> Pass:
    infer(inputs[0])  # the smallest, to bring in the weights and the code
    return lambda _: map(infer, inputs[1:])


def pytorch(name: str, batches: Callable[[], list[Any]], allocator: str) -> Pass:
    import torch
    import transformers

    install("torch", allocator)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(name).eval()
    return pass_over(batches(), lambda batch: model(torch.from_numpy(batch)).pooler_output.numpy())


def onnx_runtime(allocator: str) -> Pass:
    import huggingface_hub
    import onnxruntime

    hook, options = install("onnxruntime", allocator), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = hook.session_options(options) if hook else options
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def infer(ids: Any) -> Any:
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(None, {"input_ids": ids, **masks})[0][:, 0]

    return pass_over(token_batches(), infer)


def relax_function(allocator: str) -> Pass:
    import tvm
    from tvm import relax

    install("tvm", allocator)
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((tvm.tirx.Var("n", "int64"), 256), "float32"))
    with builder.function("main", [x]):
        y = builder.emit(relax.op.nn.relu(relax.op.subtract(x, relax.const(0.5))))
        builder.emit_func_output(relax.op.add(relax.op.multiply(y, x), y))
    memory = "naive" if allocator == "naive" else "pooled"
    main = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu(), memory)["main"]

    random = np.random.default_rng(4)
    rows = np.from_dlpack(vmmem.array(random.random((2560, 256), np.float32)))
    counts = [1, *random.choice(np.arange(2, len(rows)), 1000, replace=False)]
    inputs = [tvm.runtime.from_dlpack(rows[:count]) for count in counts]
    return pass_over(inputs, lambda batch: np.from_dlpack(main(batch))[-1].copy())


def numpy_expression(allocator: str) -> Pass:
    install("numpy", allocator)
    operands: dict[int, Any] = {}

    def evaluate(nbytes: int) -> Iterator[Any]:
        if nbytes not in operands:
            operands.clear()
            random = np.random.default_rng(5)
            operands[nbytes] = [random.random(nbytes // 4, np.float32) for _ in range(3)]
        a, b, c = operands[nbytes]
        for _ in range(max(2, 2**26 // max(nbytes, 2**13))):
            (a * b + c * a) * (b - c)
        yield ((a * b + c * a) * (b - c))[-16:]

    return evaluate


WORKLOADS: dict[str, Callable[[str], Pass]] = {
    "resnet": partial(pytorch, "microsoft/resnet-50", image_batches),
    "minilm": partial(pytorch, "sentence-transformers/all-MiniLM-L6-v2", token_batches),
    "onnxruntime": onnx_runtime,
    "tvm": relax_function,
    "numpy": numpy_expression,
}


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def baseline_rss(allocator: str) -> int:
    """Release the memory that loading left idle, since reusing it hides growth. Returns the RSS."""
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory") != (allocator == "tcmalloc"):
        raise RuntimeError(f"{allocator} was asked for, but is not what serves malloc")
    if allocator == "tcmalloc":
        process.MallocExtension_ReleaseFreeMemory()
    process.malloc_trim(0)
    vmmem.MemoryManager().clear()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return status_bytes("VmRSS")


def main() -> None:
    work, allocator = sys.argv[1:]
    one_pass = WORKLOADS[work](allocator)
    pool = vmmem.MemoryManager().get_or_create_allocator("cpu")
    baseline = baseline_rss(allocator)
    for line in sys.stdin:
        checksum, allocs, start = 0, pool.stats().allocs, time.perf_counter()
        for result in one_pass(int(line)):
            checksum = zlib.crc32(result.tobytes(), checksum)
        seconds, growth = time.perf_counter() - start, status_bytes("VmHWM") - baseline
        if (pool.stats().allocs > allocs) != (allocator == "vmmem"):
            raise RuntimeError(f"{allocator} was asked for, but is not what served {work}")
        print(json.dumps({"seconds": seconds, "growth": growth, "checksum": checksum}), flush=True)


if __name__ == "__main__":
    main()
