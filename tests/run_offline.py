"""Runs the GPU tests or the GPU benchmark with only the packages that this interpreter has.

Usage: run_offline.py test|bench [ARGUMENTS], as `make test-gpu OFFLINE=1` and
`make bench-gpu OFFLINE=1` do. Nothing is downloaded, and pip is not used.

vmmem is built into build/offline, and put on PYTHONPATH. A virtual environment would not work: if
the interpreter is already in one, a second does not see its packages, and CUDA's packages look for
NVIDIA's libraries only in the running interpreter's own site-packages.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
WORK = ROOT / "build/offline"

# With the time that a stopped run has to print its results, this stays under eight minutes.
TIME_LIMIT = float(os.environ.get("VMMEM_OFFLINE_SECONDS", 450))
SECONDS_TO_STOP = 15

# Each module, and the package that provides it. The benchmark leaves out a peer that is missing.
FOR_BENCH = {
    "scikit_build_core": "scikit-build-core",
    "numpy": "numpy",
    "cuda.bindings": "cuda-bindings",
}
FOR_TEST = FOR_BENCH | {
    "pytest": "pytest",
    "ml_dtypes": "ml_dtypes",
    "cuda.core": "cuda-core",
    "torch": "torch",
    "cupy": "cupy",
}

BUILD_WHEEL = """
import sys
from scikit_build_core import build, errors
try:
    build.build_wheel(sys.argv[1])
except (errors.NotFoundError, errors.FailedLiveProcessError) as error:
    sys.exit(str(error))
"""


def is_installed(module):
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError:  # of the package that would hold it
        return False
    return spec is not None


def require(packages):
    if missing := [package for module, package in packages.items() if not is_installed(module)]:
        sys.exit(
            f"error: {sys.executable} lacks {', '.join(missing)}, and OFFLINE=1 installs nothing. "
            "Add what is missing to it or to PYTHONPATH, or name another interpreter with PYTHON="
        )


def environment(site):
    search_path = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(search_path),
        # Bytecode is kept, so that PyTorch is compiled once, but not in the interpreter's folders.
        "PYTHONPYCACHEPREFIX": str(WORK / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def stop(process):
    """Interrupt it as Ctrl-C would, so that it reports what it has, then kill what is left."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_python(arguments, env, deadline):
    """Returns the exit status."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=ROOT, env=env, process_group=0)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        stop(process)
        sys.exit(f"error: stopped after {TIME_LIMIT:g} s. VMMEM_OFFLINE_SECONDS sets this limit")
    except KeyboardInterrupt:
        stop(process)
        sys.exit("error: interrupted")


def build(site, env, deadline):
    shutil.rmtree(site, ignore_errors=True)
    if run_python(["-P", "-c", BUILD_WHEEL, site], env, deadline) != 0:
        sys.exit(
            "error: vmmem did not build. That takes scikit-build-core 0.11 and CMake 3.26 or "
            "later, a C and C++ compiler, and Python's headers"
        )
    (wheel,) = site.glob("vmmem-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    where = [sys.executable, "-P", "-c", "import vmmem; print(vmmem.__file__)"]
    found = subprocess.run(where, env=env, stdout=subprocess.PIPE, text=True)
    if found.returncode != 0:
        sys.exit("error: vmmem was built, but cannot be imported")
    if not Path(found.stdout.strip()).is_relative_to(site):
        sys.exit(
            f"error: {sys.executable} has an editable install of vmmem, which hides this build. "
            "Uninstall that, or name another interpreter with PYTHON="
        )


def main(job, *arguments):
    deadline = time.monotonic() + TIME_LIMIT
    if sys.version_info < (3, 11):  # noqa: UP036 (no installer has checked it)
        sys.exit(f"error: {sys.executable} is older than Python 3.11")
    site, testing = WORK / job, job == "test"
    require(FOR_TEST if testing else FOR_BENCH)
    env = environment(site)
    build(site, env | {"VMMEM_ASSERTIONS": "ON" if testing else "OFF"}, deadline)
    if not testing:
        return run_python([ROOT / "benchmarks/bench_gpu.py", *arguments], env, deadline)
    # -P, or the checkout's own vmmem folder would be imported. A test that hangs shows its stack.
    pytest = "-P", "-m", "pytest", "--durations=10", "-o", "faulthandler_timeout=120"
    return run_python([*pytest, *arguments], env | {"VMMEM_TEST_GPU": "1"}, deadline)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
