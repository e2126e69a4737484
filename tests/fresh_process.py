"""Runs a function in a process in which nothing has used CUDA yet, with the stand-ins preloaded or
on a real GPU.

PyTorch's allocator can be chosen only once in a process, and importing PyTorch takes seconds. So a
server imports it once, and each call is a fork of that server. As a script, this is the server.
"""

import ast
import atexit
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path
from typing import NamedTuple

import simulator
import stand_ins

# Whether kernels run. On the simulated driver only copies and cudaMemset change memory.
COMPUTES_VALUES = simulator.ON_GPU

SECONDS_FOR_A_CALL = 300


class ProcessFailed(AssertionError):
    pass


class Request(NamedTuple):
    module: str
    path: str
    function: str
    arguments: bytes  # still pickled, because they may refer to the module
    env: dict
    search_path: list
    folder: str  # for the output and the result


def call(function, *args, env=None, **kwargs):
    """Returns what the function, which must be at the top of its module, returns in a new process.

    That process must exit cleanly, and so without any violation of the simulated driver's rules.
    What it prints is passed on. `env` is set after PyTorch is imported, which is early enough for
    the settings of its allocator and of the simulated driver.
    """
    env = {name: str(value) for name, value in (env or {}).items()}
    path = sys.modules[function.__module__].__file__
    with tempfile.TemporaryDirectory() as folder:
        arguments = pickle.dumps((args, kwargs))
        where = function.__module__, path, function.__name__
        status = _ask(_server(), Request(*where, arguments, env, sys.path, folder))
        errors = Path(folder, "stderr").read_text(errors="replace")
        print(Path(folder, "stdout").read_text(errors="replace"), end="")
        if status != 0:
            raise ProcessFailed(f"{function.__name__} ended with status {status}\n{errors}")
        print(errors, end="", file=sys.stderr)
        return pickle.loads(Path(folder, "result").read_bytes())


def in_fresh_process(test=None, *, env=None):
    """Decorates a test so that it runs through `call`. Its parameters and fixtures are pickled."""
    if test is None:
        return functools.partial(in_fresh_process, env=env)

    @functools.wraps(test)
    def run_elsewhere(*args, **kwargs):
        __tracebackhide__ = True
        return call(test, *args, env=env, **kwargs)

    run_elsewhere.body = test
    return run_elsewhere


@functools.cache
def _server():
    env = os.environ | stand_ins.environment()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], env=env, **pipes)
    atexit.register(server.communicate)
    return server


def _ask(server, request):
    pickle.dump(tuple(request), server.stdin)
    server.stdin.flush()
    if not (answer := server.stdout.readline()):
        raise ProcessFailed(f"the server that imports PyTorch ended with status {server.wait()}")
    return int(answer)


def _wait_for_requests():
    """Returns in each forked process, with its request."""
    while True:
        try:
            request = Request(*pickle.load(sys.stdin.buffer))
        except EOFError:
            os._exit(0)  # there is nothing to flush, and unloading PyTorch is slow
        if not (child := os.fork()):
            return request
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _import_with_explained_asserts(name, path):
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(path).read_bytes()
    tree = ast.parse(source)
    rewrite_asserts(tree, source, path)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    exec(compile(tree, path, "exec"), vars(module))
    return module


def _run(request):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(Path(request.folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    # A process that crashes or hangs shows where.
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(SECONDS_FOR_A_CALL)
    os.environ.update(request.env)
    sys.path[:] = request.search_path

    if request.module.startswith("test_"):
        module = _import_with_explained_asserts(request.module, request.path)
    else:
        module = importlib.import_module(Path(request.path).stem)
    function = getattr(module, request.function)
    args, kwargs = pickle.loads(request.arguments)
    result = getattr(function, "body", function)(*args, **kwargs)
    Path(request.folder, "result").write_bytes(pickle.dumps(result))


def _serve():
    # Optimisers import torch._dynamo, which takes as long as torch does.
    for name in "torch", "torch._dynamo", "pytest":
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy all of their objects as it collected garbage
    request = _wait_for_requests()
    try:
        _run(request)
    except BaseException:  # pytest's own failures are not Exceptions
        traceback.print_exc()
        sys.exit(1)


if __name__ == "__main__":
    _serve()
