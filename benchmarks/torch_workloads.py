"""Training and generation with a small transformer, on cuda:0.

Each workload builds its model, and returns a function that does one round of the work. Every round
has the same shapes. No value decides what is allocated, so they also run where kernels do nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Round = Callable[[], None]

LAYERS, WIDTH, HEADS, VOCABULARY = 6, 512, 8, 16384
BATCH, LENGTHS = 8, (256, 96, 448, 160, 512, 320, 64, 384)
PROMPTS, NEW_TOKENS = ((4, 200), (1, 480), (8, 64), (2, 350)), 16


def _new_layer() -> Any:
    return nn.ModuleDict(
        {
            "norm": nn.LayerNorm(WIDTH),
            "project": nn.Linear(WIDTH, 3 * WIDTH),
            "merge": nn.Linear(WIDTH, WIDTH),
            "feed_forward": nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                nn.Linear(4 * WIDTH, WIDTH),
            ),
        }
    )


class Transformer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device("cuda:0"):
            self.embed = nn.Embedding(VOCABULARY, WIDTH)
            self.layers = nn.ModuleList(_new_layer() for _ in range(LAYERS))
            self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.parameters = list(nn.ModuleList([self.embed, self.layers, self.predict]).parameters())

    def states(self, tokens: Any, cache: dict[int, Any] | None = None) -> Any:
        """`cache` holds each layer's keys and values for the earlier tokens, and is extended."""
        states = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            projected = layer.project(layer.norm(states)).unflatten(2, (3, HEADS, -1))
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            if cache is not None:
                if index in cache:
                    keys = torch.cat([cache[index][0], keys], 2)
                    values = torch.cat([cache[index][1], values], 2)
                cache[index] = keys, values
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=tokens.shape[1] > 1
            )
            states = states + layer.merge(attended.transpose(1, 2).flatten(2))
            states = states + layer.feed_forward(states)
        return states


def _random_tokens(batch: int, length: int, device: str = "cuda:0") -> Any:
    return torch.randint(VOCABULARY, (batch, length), device=device)


# ---- Training ----


def _training_step(capturable: bool = False) -> Callable[[Any], None]:
    model = Transformer()
    optimiser = torch.optim.AdamW(model.parameters, capturable=capturable)

    def step(tokens: Any) -> None:
        logits = model.predict(model.states(tokens[:, :-1]))
        functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def training(lengths: tuple[int, ...] = LENGTHS) -> Round:
    step = _training_step()

    def one_round() -> None:
        for length in lengths:
            step(_random_tokens(BATCH, length))

    return one_round


def training_at_one_length() -> Round:
    return training((256,) * len(LENGTHS))


def training_with_prefetch() -> Round:
    """A second stream uploads each batch while the step before it runs."""
    step, uploader = _training_step(), torch.cuda.Stream()
    batches = [_random_tokens(BATCH, length, "cpu").pin_memory() for length in LENGTHS]

    def upload(batch: Any) -> Any:
        with torch.cuda.stream(uploader):
            return batch.to("cuda:0", non_blocking=True)

    def one_round() -> None:
        main, coming = torch.cuda.current_stream(), upload(batches[0])
        for batch in [*batches[1:], None]:
            main.wait_stream(uploader)
            tokens, coming = coming, None if batch is None else upload(batch)
            tokens.record_stream(main)
            step(tokens)

    return one_round


def training_with_empty_cache() -> Round:
    epoch = training()

    def one_round() -> None:
        epoch()
        torch.cuda.empty_cache()

    return one_round


def training_in_graphs() -> Round:
    """One graph for each of three lengths, which share a pool."""
    step, side = _training_step(capturable=True), torch.cuda.Stream()
    inputs = [_random_tokens(BATCH, length) for length in LENGTHS[:3]]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(inputs[0])
    torch.cuda.current_stream().wait_stream(side)
    pool = torch.cuda.graph_pool_handle()
    graphs = [(torch.cuda.CUDAGraph(), tokens) for tokens in inputs]
    for graph, tokens in graphs:
        with torch.cuda.graph(graph, pool):
            step(tokens)

    def one_round(_step: object) -> None:
        for graph, _tokens in graphs:
            graph.replay()

    return partial(one_round, step)  # the graphs use the model's memory, so it must stay alive


# ---- Generation ----


def _generate(model: Transformer, prompts: tuple[tuple[int, int], ...]) -> Iterator[None]:
    """Yields after each new token."""
    for batch, length in prompts:
        tokens = _random_tokens(batch, length)
        cache: dict[int, Any] = {}
        for _ in range(NEW_TOKENS):
            tokens = model.predict(model.states(tokens, cache)[:, -1:]).argmax(2)
            yield


def _generation_on(streams: list[Any]) -> Round:
    """Each stream has the prompts in another order, and the streams take turns at a token."""
    model = Transformer()
    torch.cuda.synchronize()

    def one_round() -> None:
        jobs = [_generate(model, PROMPTS[turn:] + PROMPTS[:turn]) for turn in range(len(streams))]
        for _ in range(len(PROMPTS) * NEW_TOKENS):
            for stream, job in zip(streams, jobs, strict=True):
                with torch.no_grad(), torch.cuda.stream(stream):
                    next(job)

    return one_round


def generation() -> Round:
    return _generation_on([torch.cuda.current_stream()])


def generation_on_two_streams() -> Round:
    return _generation_on([torch.cuda.Stream(), torch.cuda.Stream()])


# ---- Large batches through two streams ----


def pipeline() -> Round:
    """One stream makes batches of 8 to 64 MiB, and another uses them. The host waits for each
    result two batches later, as a server that returns them would."""
    producer, consumer = torch.cuda.Stream(), torch.cuda.current_stream()

    def one_round() -> None:
        finished = []
        for length in LENGTHS * 4:
            with torch.cuda.stream(producer):
                batch = torch.randn(length, 2**15, device="cuda:0")
            consumer.wait_stream(producer)
            batch.record_stream(consumer)
            (batch * 2).relu().sum()
            finished.append(consumer.record_event())
            if len(finished) > 2:
                finished.pop(0).synchronize()

    return one_round
