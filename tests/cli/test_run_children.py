"""`vmmem run` follows a program's children, however they start."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import covered_worker
import numpy as np
import pytest
from covered_worker import assert_covered
from summaries import summaries
from support import MIB, command, run, wait_until

from vmmem.lifetimes import load

LIMIT = "--limit", "32MiB"


@pytest.fixture(autouse=True)
def _with_the_worker():
    shutil.copy(covered_worker.__file__, ".")


def run_main(body, *options):
    lines = ["import os, subprocess, sys", "from covered_worker import use_malloc, work"]
    lines += ["if __name__ == '__main__':", *("    " + line for line in body.splitlines())]
    Path("main.py").write_text("\n".join(lines))
    result = command("run", *LIMIT, *options, "main.py")
    assert result.returncode == 0, result.stderr
    return result


def assert_printed_processes_are_covered(result):
    pids, found = set(map(int, result.stdout.split())), summaries(result.stderr)
    assert pids
    assert len(found) > len(pids)  # the parent has a line too
    for pid in pids:
        assert_covered(found[pid])


IN_A_POOL = """import multiprocessing
with multiprocessing.get_context({!r}).Pool(1) as pool:  # which ends its workers by SIGTERM
    print(pool.apply(work))"""
WORKER = "[sys.executable, 'covered_worker.py']"

WAYS = {
    "fork": "os.wait() if os.fork() else (print(work(), flush=True), os._exit(0))",
    **{f"{method} pool": IN_A_POOL.format(method) for method in ("fork", "spawn", "forkserver")},
    "subprocess": f"subprocess.run({WORKER})",
    "shell": f"os.system(' '.join({WORKER}) + '; true')",
    "its own path": f"subprocess.run({WORKER}, env=os.environ | {{'PYTHONPATH': '/'}})",
    "captured output": f"""child = subprocess.run({WORKER}, capture_output=True)
assert child.stderr == b""
print(int(child.stdout))""",
}

LIBRARIES = {
    "joblib": """from joblib import Parallel, delayed
print(*Parallel(2)(delayed(work)() for _ in range(4)))""",
    "DataLoader": """from torch.utils.data import DataLoader
print(*DataLoader(range(4), num_workers=2, collate_fn=work))""",
    "Dask": """import numpy, vmmem
from distributed import Client, LocalCluster
with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
    with Client(cluster) as client:
        for worker in client.scheduler_info()["workers"]:
            print(client.submit(work, workers=worker, pure=False).result())
            sent = client.scatter(vmmem.array(numpy.arange(10**5)), workers=worker, hash=False)
            back = client.submit(lambda x: vmmem.array(x.numpy() * 2), sent).result()
            assert isinstance(back, vmmem.NDArray)
            assert (back.numpy() == numpy.arange(10**5) * 2).all()""",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_child_has_its_pool_hooks_and_limit(way):
    assert_printed_processes_are_covered(run_main(WAYS[way]))


@pytest.mark.peers
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_s_workers_are_covered(library):
    assert_printed_processes_are_covered(run_main(LIBRARIES[library]))


SERVERS = {
    "uvicorn": "-m uvicorn covered_worker:asgi_app --workers 2 --lifespan off --fd {}",
    "gunicorn": "-m gunicorn covered_worker:wsgi_app --workers 2 --bind fd://{}",
}


@contextlib.contextmanager
def serving(server):
    with socket.create_server(("127.0.0.1", 0)) as listener, open("stderr", "w") as stderr:
        words = [sys.executable, "-P", "-m", "vmmem", "run", *LIMIT, "--trace", "run.csv"]
        words += SERVERS[server].format(listener.fileno()).split()
        with subprocess.Popen(words, stderr=stderr, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.terminate()


@pytest.mark.peers
@pytest.mark.parametrize("server", SERVERS)
def test_each_of_a_server_s_workers_is_covered_and_traced(server):
    pids, direct = set(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(url):
        with direct.open(url, timeout=60) as response:
            return int(response.read())

    with serving(server) as url, ThreadPoolExecutor(4) as clients:
        wait_until(lambda: pids.update(clients.map(ask, [url] * 4)) or len(pids) == 2)
    found = summaries(Path("stderr").read_text())
    for pid in pids:
        assert_covered(found[pid])
        assert 20 * MIB in load(f"run.{pid}.csv").size


def test_a_forked_child_s_trace_and_figures_begin_at_the_fork():
    result = run_main(f"use_malloc(200 * 2**20)\n{WAYS['fork']}", "--trace", "run.csv.gz")
    pid = int(result.stdout)
    assert summaries(result.stderr)[pid].live < 100
    parent, child = load("run.csv.gz").size, load(f"run.{pid}.csv.gz").size
    assert max(parent) >= 200 * MIB > max(child) >= 50 * MIB
    assert 20 * MIB not in parent


def test_python_does_not_warn_of_vmmem_s_thread_at_a_fork():
    code = """import covered_worker, os, time, warnings
warnings.simplefilter("always")
covered_worker.use_malloc(100 * 2**20)
while len(os.listdir("/proc/self/task")) == 1:
    time.sleep(0.001)
os.wait() if os.fork() else os._exit(0)
"""
    result = command("run", "--decay", "1000", "-c", code)
    assert result.returncode == 0
    assert "Warning" not in result.stderr


def test_a_python_without_vmmem_runs_undisturbed_and_is_not_called_hooked():
    venv.create("other")
    site = Path(sysconfig.get_path("purelib", vars={"base": "other"}))
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    code = "import os, numpy; numpy.ones(2**23); print(os.getpid())"
    words = ["other/bin/python", "-c", code]
    result = run_main(f"""child = subprocess.run({words}, capture_output=True)
assert (child.returncode, child.stderr) == (0, b"")
print(int(child.stdout))""")
    summary = summaries(result.stderr)[int(result.stdout)]
    assert summary.hosts.startswith("numpy not hooked")
    assert summary.live >= 64
    assert "does not have this copy of vmmem" in result.stderr


def test_an_isolated_python_is_not_called_hooked():
    code = "import os, numpy; numpy.ones(2**23); print(os.getpid())"
    result = run_main(f"subprocess.run([sys.executable, '-I', '-c', {code!r}], check=True)")
    assert summaries(result.stderr)[int(result.stdout)].hosts == ""


def test_a_static_program_runs_undisturbed():
    source = "#include <stdlib.h>\nint main(void) { return malloc(1 << 24) ? 5 : 1; }"
    run(os.environ.get("CC", "cc"), "-static", "-xc", "-", "-o", "static", input=source)
    for words in ["./static"], ["sh", "-c", "./static; exit $?"]:
        result = command("run", *words)
        assert (result.returncode, result.stderr) == (5, "")


def test_an_inner_run_has_its_own_settings():
    inner = sys.executable, "-m", "vmmem", "run", *LIMIT, "covered_worker.py"
    result = command("run", "--limit", "8MiB", "--hosts-only", *inner)
    assert_covered(summaries(result.stderr)[int(result.stdout)])
