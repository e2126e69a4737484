"""Runs tests in other settings than the editable build.

asan    the extension and the library, under AddressSanitizer and UBSan
wheel   one built wheel, on each supported Python, and with the oldest NumPy that is declared
numpy   NumPy's own tests of multiarray, with and without vmmem's handler
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent.resolve()
WORK = ROOT / "build/elsewhere"
PYTHONS = ("3.11", "3.12", "3.13")

# These build or drive native programs, and so do not depend on the Python or the extension.
NATIVE = [
    "release/test_packaging.py",
    "native/test_faults.py",
    "allocators/test_concurrency.py",
    "cuda/test_native.py",
]
# These measure or limit the whole process, or replace parts of it, which ASan also does.
NOT_UNDER_ASAN = [
    *(
        "allocators/test_environments.py",
        "native/test_c_api.py",
        "allocators/test_debug_mode.py",
        "examples/test_gpt2.py",
    ),
    "allocators/test_field_reports.py::test_a_refusal_by_the_backend_is_survived",
    "allocators/test_field_reports.py::test_repeated_expressions_stop_faulting",
    "allocators/test_pool.py::test_a_warm_pool_takes_nothing_from_the_system",
    "allocators/test_pool.py::test_dead_pools_leave_no_mappings_behind",
    "cuda/test_random.py::test_the_random_test_fails_if_the_pool_ignores_its_events",
    "cuda/test_simulator.py::test_a_whole_process_fails",
]
SLOW = [
    "planning/test_planning.py",
    "allocators/test_model.py",
    "cuda/test_random.py",
    "cuda/test_devices.py",
    "native/test_c_api.py",
]


def call(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def build_wheel(folder, *settings):
    shutil.rmtree(folder, ignore_errors=True)
    call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, *settings, ROOT)
    return next(folder.glob("vmmem-*.whl"))


def new_environment(python, folder):
    call(python, "-m", "venv", "--clear", "--without-pip", folder)
    return folder / "bin/python"


def install(python, *arguments):
    call(sys.executable, "-m", "pip", "--python", python, "install", "-q", *arguments, cwd=ROOT)


def run_tests(*python, left_out, env=None):
    skips = [f"--deselect=tests/{name}" for name in left_out]
    call(
        *python,
        "-P",
        "-m",
        "pytest",
        "-q",
        "-n",
        "2",
        *skips,
        cwd=ROOT,
        env=os.environ | (env or {}),
    )


def asan():
    settings = "-Ccmake.define.VMMEM_SANITIZE=address,undefined", "-Cinstall.strip=false"
    wheel = build_wheel(WORK / "asan-wheel", *settings)
    python = new_environment(sys.executable, WORK / "asan")
    install(python, "--no-deps", wheel)
    # Borrows this environment's packages, but not the hook of its editable install.
    (site,) = (WORK / "asan").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # ASan must find C++'s throw at start-up, though Python itself is C.
    runtimes = [output("cc", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",
    }
    command = "setarch", platform.machine(), "--addr-no-randomize", python
    run_tests(*command, left_out=NATIVE + NOT_UNDER_ASAN, env=env)


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    conda = WORK / f"python-{version}"
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for candidate in filter(None, [*candidates, *conda.glob("bin/python")]):
        if output(candidate, "--version").startswith(f"Python {version}."):
            return candidate
    if not shutil.which("micromamba"):
        sys.exit(f"error: install python{version}, or micromamba to fetch it")
    call("micromamba", "create", "-qy", "-p", conda, "-c", "conda-forge", f"python={version}")
    return conda / "bin/python"


def wheel():
    (declared,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = re.sub(">=", "==", declared)
    built = build_wheel(WORK / "wheel")
    for version in PYTHONS:
        requirement = oldest if version == PYTHONS[0] else declared
        print(f"Python {version}, {requirement}", flush=True)
        python = new_environment(find_python(version), WORK / version)
        install(python, built, requirement, "--group", "test")
        run_tests(python, left_out=NATIVE + SLOW)


def outcomes_of_numpy_s_tests(name, *launcher):
    folder = WORK / "numpy"
    folder.mkdir(parents=True, exist_ok=True)
    report = folder / f"{name}.xml"
    report.unlink(missing_ok=True)
    tests = "--pyargs", "numpy._core.tests.test_multiarray"
    options = (
        "-q",
        "-c",
        os.devnull,
        "--rootdir",
        folder,
        "--disable-warnings",
        f"--junitxml={report}",
    )
    env = {"NPY_AVAILABLE_MEM": "4GB"} | os.environ  # else one test takes 18 GB
    command = [sys.executable, *launcher, "-m", "pytest", *options, *tests]
    subprocess.run(command, cwd=folder, env=env)
    cases = ElementTree.parse(report).iter("testcase")
    return {
        (case.get("classname"), case.get("name")): [part.tag for part in case] for case in cases
    }


def numpy():
    plain = outcomes_of_numpy_s_tests("plain")
    hooked = outcomes_of_numpy_s_tests("hooked", "-m", "vmmem", "run")
    differing = sorted(test for test in plain | hooked if plain.get(test) != hooked.get(test))
    passed = list(hooked.values()).count([])
    if differing or passed < 1000:
        sys.exit(f"error: {passed} passed under the handler, and these differ: {differing}")
    print(f"The same {passed} of NumPy's tests pass with and without the handler.")


if __name__ == "__main__":
    {"asan": asan, "wheel": wheel, "numpy": numpy}[sys.argv[1]]()
