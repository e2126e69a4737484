"""Measures embedding_service.py on two workers, as it gets one huge request among small ones.

Each worker gets its requests over a connection of its own, at a fixed pace. Otherwise the kernel
would choose the worker, and a faster allocator would be given more to do.
"""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from contenders import Contender
from process_status import members_of_group, page_faults, proc_mib, reset_peak_rss
from report import Figures

WORKERS = 2
SECONDS_BETWEEN_REQUESTS = 0.5
# These hold whole cycles of SMALL_REQUESTS, so that RSS is always read after the same request.
# Warming takes two, because ONNX Runtime plans its memory anew when it sees a shape again.
SECONDS_OF_WARMING, SECONDS_DURING_THE_SPIKE, SECONDS_AFTER_THE_SPIKE = 4, 2, 10
TIMEOUT_SECONDS = 60

WORDS = ["the", "river", "market", "opens", "early", "and", "people", "buy", "fresh", "bread"]


def _texts(count: int, words: int) -> list[str]:
    choose = random.Random(count * words).choices
    return [" ".join(choose(WORDS, k=words)) for _ in range(count)]


SMALL_REQUESTS = [_texts(1, 16), _texts(8, 120), _texts(4, 40), _texts(2, 80)]
HUGE_REQUEST = _texts(16, 510)


def model_environment() -> dict[str, str]:
    """Download the model once, so that no server needs the network."""
    from huggingface_hub import hf_hub_download

    files = {"MODEL_FILE": "onnx/model.onnx", "TOKENIZER_FILE": "tokenizer.json"}
    return {name: hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for name, file in files.items()}


def _post(connection: HTTPConnection, path: str, body: object = None) -> Any:
    connection.request(
        "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise RuntimeError(f"the service answered {path} with {response.status}: {answer!r}")
    return json.loads(answer)


def _embed(worker: HTTPConnection, texts: list[str]) -> float:
    """Returns a number that depends on the whole answer."""
    return float(sum(abs(value) for row in _post(worker, "/embed", texts) for value in row))


def _send_small_requests(worker: HTTPConnection, seconds: float) -> float:
    start, result = time.monotonic(), 0.0
    count = round(seconds / SECONDS_BETWEEN_REQUESTS)
    for sent, texts in enumerate(itertools.islice(itertools.cycle(SMALL_REQUESTS), count), 1):
        result += _embed(worker, texts)
        time.sleep(max(0, start + sent * SECONDS_BETWEEN_REQUESTS - time.monotonic()))
    return result


def _stop(server: subprocess.Popen[str]) -> None:
    server.terminate()
    try:
        server.wait(10)
    finally:
        # This reaches a worker that is stuck, or whose supervisor has died.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def _connect_to_each_worker(port: int, stack: contextlib.ExitStack) -> list[HTTPConnection]:
    workers: dict[int, HTTPConnection] = {}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(workers) < WORKERS:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(workers)} of the service's {WORKERS} workers answered")
        connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
        stack.callback(connection.close)
        if workers.setdefault(_post(connection, "/pid"), connection) is not connection:
            connection.close()
            time.sleep(0.05)
    return list(workers.values())


@contextlib.contextmanager
def _serving(
    contender: Contender, environment: Mapping[str, str]
) -> Iterator[tuple[list[int], list[HTTPConnection]]]:
    """Yields the IDs of all the service's processes, and a connection to each worker."""
    with contextlib.ExitStack() as stack:
        # The server inherits its socket, so no other program can take the port in between.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            command = ["-m", "uvicorn", "embedding_service:app", f"--workers={WORKERS}"]
            command += [f"--fd={descriptor}", f"--app-dir={Path(__file__).parent}"]
            command += [f"--timeout-keep-alive={TIMEOUT_SECONDS}", "--log-level=warning"]
            server = stack.enter_context(
                contender.launch(command, environment, pass_fds=[descriptor], process_group=0)
            )
            stack.callback(_stop, server)
        workers = _connect_to_each_worker(port, stack)
        yield members_of_group(server.pid), workers


def measure(contender: Contender, model: Mapping[str, str]) -> Figures:
    """Every figure of memory is a sum over uvicorn's supervisor and all its children."""
    with ThreadPoolExecutor(WORKERS) as clients, _serving(contender, model) as service:
        pids, workers = service

        def total_mib(field: str) -> float:
            return sum(proc_mib("status", field, pid) for pid in pids)

        def small_requests_to_all(seconds: float) -> float:
            return sum(clients.map(_send_small_requests, workers, itertools.repeat(seconds)))

        figures: Figures = {"start_up_faults": sum(map(page_faults, pids))}
        # A worker has a peak of its own while it loads the model. That is over before the spike,
        # so it must not be added to the other worker's peak.
        for pid in pids:
            reset_peak_rss(pid)
        result = small_requests_to_all(SECONDS_OF_WARMING)
        figures["warm"] = total_mib("VmRSS")

        meanwhile = clients.submit(_send_small_requests, workers[1], SECONDS_DURING_THE_SPIKE)
        result += _embed(workers[0], HUGE_REQUEST)
        spike_ended = time.monotonic()
        result += meanwhile.result() + small_requests_to_all(SECONDS_AFTER_THE_SPIKE)
        figures |= {
            # This is more than was planned if the machine cannot keep up with the requests.
            "seconds_later": time.monotonic() - spike_ended,
            "later": total_mib("VmRSS"),
            "peak": total_mib("VmHWM"),
            "faults": sum(map(page_faults, pids)),
            "result": result,
        }
        expected = urlencode({"malloc": contender.malloc, "hooked": contender.hooked})
        for worker in workers:
            _post(worker, f"/require?{expected}")
        return figures
