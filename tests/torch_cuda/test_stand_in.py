"""PyTorch with its own allocators, and no vmmem: how far the stand-ins can be trusted."""

import ctypes
import os

import pytest
import simulator
import torch
from fresh_process import COMPUTES_VALUES, ProcessFailed, call, in_fresh_process

MIB = 2**20


def counting(count, device="cuda"):
    """Copied from the host, since a kernel would compute nothing on the simulated driver."""
    return torch.arange(count, dtype=torch.float32).to(device)


def runtime():
    return ctypes.CDLL("libcudart.so.13")


def current_handle():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


@pytest.mark.parametrize("expandable", [False, True])
@in_fresh_process
def test_training_with_each_allocator(expandable):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, device="cuda")
    optimiser, inputs = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 64, device="cuda")
    losses = []
    for _ in range(3):
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()} == {expandable}
    assert all(parameter.grad.is_cuda for parameter in model.parameters())
    if COMPUTES_VALUES:
        assert losses[2] < losses[0]

    before, block = torch.cuda.memory_reserved(), torch.zeros(64 * MIB, device="cuda")
    del block  # with its fill still queued
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")


@pytest.mark.sim
@in_fresh_process
def test_the_runtime_adds_no_driver_call_to_a_warm_allocation():
    torch.empty(MIB, device="cuda")
    with simulator.counting_calls() as calls:
        torch.empty(MIB, device="cuda")
    assert set(calls) <= {"cuDevicePrimaryCtxGetState"}  # PyTorch's device guard asks this


@pytest.mark.sim
@in_fresh_process
def test_each_kind_of_kernel_keeps_its_own_stream_busy():
    x, side = torch.empty(1, 1, 8, 8, device="cuda"), torch.cuda.Stream()
    matrix = x[0, 0]
    for work in (
        lambda: x * 2,
        lambda: matrix @ matrix,
        lambda: torch.nn.functional.linear(matrix, matrix, matrix[0]),
        lambda: torch.nn.functional.conv2d(x, x),
    ):
        with torch.cuda.stream(side):
            work()
        event = side.record_event()
        assert (event.query(), torch.cuda.current_stream().query()) == (False, True)
        event.synchronize()
        assert side.query()


@in_fresh_process
def test_a_graph_that_forks_replays_its_copies():
    source, first, second = counting(8), counting(8), counting(8)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        temporary = source.clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first.copy_(temporary)
        torch.cuda.current_stream().wait_stream(side)
        second.copy_(first)
    for value in 3, 4:
        source.copy_(torch.full((8,), float(value)))
        graph.replay()
        assert second.tolist() == [value] * 8


@in_fresh_process
def test_a_mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        x = counting(4)
    assert [segment["address"] for segment in pool.snapshot()] == [x.data_ptr()]
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.sim
@pytest.mark.parametrize("expandable", [False, True])
@in_fresh_process
def test_a_copy_between_peers(expandable):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    with simulator.counting_calls() as calls:
        copied = counting(4, "cuda:1").to("cuda:0")
    assert calls["cuCtxEnablePeerAccess"] == 1
    assert copied.tolist() == [0, 1, 2, 3]


@in_fresh_process
def test_a_host_function_runs_after_the_work_before_it():
    pinned, seen = torch.zeros(4).pin_memory(), []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.extend(pinned.tolist()))
    pinned.copy_(counting(4), non_blocking=True)
    assert runtime().cudaLaunchHostFunc(current_handle(), function, None) == 0
    torch.cuda.synchronize()
    assert seen == [0, 1, 2, 3]


def reverse_in_place(queue):
    tensor = queue.get()
    tensor.copy_(tensor.cpu().flip(0))
    torch.cuda.synchronize()


@in_fresh_process
def test_a_tensor_is_shared_with_another_process():
    context = torch.multiprocessing.get_context("spawn")
    tensor, queue = counting(4), context.SimpleQueue()
    queue.put(tensor)
    process = context.Process(target=reverse_in_place, args=(queue,))
    process.start()
    process.join()
    assert (process.exitcode, tensor.tolist()) == (0, [3, 2, 1, 0])


@pytest.mark.sim
@in_fresh_process
def test_cudnn_s_benchmark_tries_the_engine_that_needs_a_workspace():
    torch.backends.cudnn.benchmark = True
    torch.nn.Conv2d(3, 8, 3, device="cuda")(torch.empty(1, 3, 8, 8, device="cuda")).sum().backward()
    assert torch.cuda.max_memory_allocated() > 8 * MIB > torch.cuda.memory_allocated()


def call_a_function_without_a_body():
    return runtime().cudaMallocArray()


@pytest.mark.sim
def test_a_function_without_a_body_fails_and_says_so(capsys):
    assert call(call_a_function_without_a_body) == 801  # cudaErrorNotSupported
    assert "cudaMallocArray is not simulated" in capsys.readouterr().err


# ---- fresh_process ----


def fail_an_assertion():
    length = 2
    assert length == 3


def use_a_dead_stream():
    stream = ctypes.c_void_p()
    runtime().cudaStreamCreate(ctypes.byref(stream))
    runtime().cudaStreamDestroy(stream)
    runtime().cudaStreamQuery(stream)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (fail_an_assertion, "assert 2 == 3"),
        pytest.param(use_a_dead_stream, "status 70\nCUDA violation", marks=pytest.mark.sim),
    ],
)
def test_a_failure_in_the_process_reaches_the_caller(function, message):
    with pytest.raises(ProcessFailed, match=message):
        call(function)
