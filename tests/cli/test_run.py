"""A program under `vmmem run` is on the pool, and otherwise finds nothing changed."""

import os
import py_compile
import resource
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest
from summaries import summaries
from support import MIB, command

from vmmem.lifetimes import load

VMMEM = str(Path(sys.executable).with_name("vmmem"))


def assert_as_under_python(*words, launcher=(VMMEM,), **options):
    plain, ours = (
        subprocess.run([*start, *words], capture_output=True, text=True, **options)
        for start in ([sys.executable], [*launcher, "run", "--limit", "1GiB"])
    )
    errors = [line for line in ours.stderr.splitlines() if not line.startswith("vmmem: pid")]
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert errors == plain.stderr.splitlines()
    return plain


def only_summary(result):
    (summary,) = summaries(result.stderr).values()
    return summary


# ---- as it would have run ----

SHOW_SETTING = """
import sys
print(sorted(sys.modules))
import atexit, os, pickle, signal
class Mine: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine())))))
print(__name__, globals().get("__file__"), sys.argv, sys.path, sys.flags, sys.stdin.read())
print(os.environ.get("PYTHONPATH"), list(map(signal.getsignal, range(1, 32))))
sys.exit(7)
"""


@pytest.mark.parametrize(
    "program",
    [
        ["app/__main__.py"],
        ["-m", "app"],
        ["app"],
        ["app.pyc"],
        ["app.pyz"],
        ["-c", SHOW_SETTING],
        ["-"],
    ],
    ids=lambda words: words[0],
)
def test_a_program_sees_what_python_would_show_it(program):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(SHOW_SETTING)
    py_compile.compile("app/__main__.py", "app.pyc")
    zipapp.create_archive("app")
    words = [*program, "--limit", "x", "-m", "--", "-h"]
    assert assert_as_under_python(*words, input=SHOW_SETTING).returncode == 7


def test_a_traceback_is_python_s_own():
    assert "ZeroDivisionError" in assert_as_under_python("-c", "1 / 0").stderr


@pytest.mark.parametrize("launcher", [(VMMEM,), (sys.executable, "-m", "vmmem")])
def test_modules_beside_the_script_are_the_program_s(launcher):
    names = "csv", "json", "gzip", "random", "argparse", "hashlib", "html", "tempfile", "shutil"
    for name in names:
        Path(f"{name}.py").write_text("print('imported', __name__)")
    Path("app.py").write_text(f"import numpy; print('numpy first'); import {', '.join(names)}")
    plain = assert_as_under_python("app.py", launcher=launcher)
    assert plain.stdout.count("imported") == len(names)
    assert "numpy hooked" in only_summary(command("run", "app.py")).hosts


def test_the_program_can_choose_its_threads_before_importing_numpy():
    code = """import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy
print(len(os.listdir("/proc/self/task")))
"""
    assert assert_as_under_python("-c", code).stdout == "1\n"


def test_another_sitecustomize_and_the_user_s_path_are_kept():
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("import sys; sys.path.append('customized')")
    env = os.environ | {"PYTHONPATH": "mine"}
    plain = assert_as_under_python("-c", SHOW_SETTING, env=env, input="")
    assert "customized" in plain.stdout


def test_the_interpreter_s_options_reach_the_program():
    words = [sys.executable, "-O", "-Werror", "-m", "vmmem", "run", "-c"]
    code = "import sys, numpy; print(__debug__, sys.warnoptions)"
    assert subprocess.check_output([*words, code], text=True) == "False ['error']\n"


def test_a_command_on_the_path_keeps_its_id_arguments_and_status():
    words = [VMMEM, "run", "sh", "-c", 'echo $$ "$0" "$1"; exit 9', "--limit", "a b"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.read() == f"{process.pid} --limit a b\n"
    assert process.returncode == 9


@pytest.mark.parametrize(
    ("text", "mode"),
    [("#!/bin/sh\necho ran", 0o755), ("print('ran')", 0o644), ("print('ran')", 0o755)],
)
def test_a_file_with_no_suffix_is_run_by_the_right_interpreter(text, mode):
    Path("tool").write_text(text)
    Path("tool").chmod(mode)
    assert command("run", "tool").stdout == "ran\n"


def test_a_finder_with_no_find_spec_is_passed_over():
    code = """import sys
class Old:
    def find_module(self, name, path=None): pass
sys.meta_path.insert(0, Old()), sys.meta_path.insert(2, Old())
import numpy
"""
    result = command("run", "-c", code)
    assert result.returncode == 0
    assert "numpy hooked" in only_summary(result).hosts


# ---- on the pool ----


def test_a_program_that_is_not_python_is_on_the_pool():
    lines = [f"{number * 7919 % 100_000:06}\n" for number in range(100_000)]
    result = command("run", "--trace", "run.csv", "sort", "-S", "20M", input="".join(lines))
    assert result.stdout == "".join(sorted(lines))
    summary = only_summary(result)
    assert (summary.name, summary.hosts) == ("sort", "")
    assert summary.live >= 20
    assert max(load("run.csv").size) >= 20 * MIB


def test_a_program_that_takes_nothing_from_the_pool_has_no_line():
    assert command("run", "true").stderr == ""


def test_hosts_only_leaves_malloc_and_arrow_alone():
    code = """import ctypes, os, numpy
kept = numpy.ones(2**20), ctypes.CDLL(None).malloc(2**25)
print(os.environ.get("ARROW_DEFAULT_MEMORY_POOL"))
"""
    whole, hosts = command("run", "-c", code), command("run", "--hosts-only", "-c", code)
    assert (whole.stdout, hosts.stdout) == ("system\n", "None\n")
    assert 8 <= only_summary(hosts).live < 9 < 40 <= only_summary(whole).live
    chosen = command("run", "-c", code, env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "mimalloc"})
    assert chosen.stdout == "mimalloc\n"


def test_under_a_limit_on_addresses_only_the_hosts_are_covered_and_it_says_so():
    code = "import ctypes, numpy; kept = numpy.ones(2**20), ctypes.CDLL(None).malloc(2**25)"
    result = command(
        *("run", "-c", code),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36)),
    )
    assert result.stderr.startswith("vmmem: ulimit -v is set, so this runs as with --hosts-only\n")
    assert 8 <= only_summary(result).live < 9


def test_the_limit_binds_tensors_but_not_other_blocks():
    code = """import ctypes, numpy as np, vmmem
before = ctypes.CDLL(None).malloc(100 * 2**20)
kept = np.ones(24 * 2**20, "uint8")
after = ctypes.CDLL(None).malloc(100 * 2**20)
for make in np.empty, vmmem.empty:
    try:
        make(10 * 2**20, "uint8")
    except MemoryError:
        print("refused")
"""
    result = command("run", "--limit", "32MiB", "-c", code)
    summary = only_summary(result)
    assert (result.stdout, summary.refused) == ("refused\n" * 2, 2)
    assert summary.live >= 224


def test_a_program_runs_within_its_limit_and_is_traced():
    Path("program.py").write_text("""
import os, sys, threading, numpy as np
kept = np.ones(2**20)
thread = threading.Thread(target=np.ones, args=[2**21])
thread.start(), thread.join()
if not os.fork():
    sys.exit()
os.wait(), os.chdir("/")
np.ones(2**23)
""")
    options = "--hosts-only", "--limit", "32MiB", "--trace", "run.csv.gz"
    result = command("run", *options, "program.py")
    assert result.returncode == 1
    assert "MemoryError" in result.stderr
    summary = only_summary(result)
    assert summary.hosts.startswith("numpy hooked, torch not imported")
    assert summary.live == 24
    assert sorted(load("run.csv.gz").size)[-2:] == [8 * MIB, 16 * MIB]
    short = command("run", "--trace", "run.csv", "--trace-memory", "64", "program.py")
    assert "the trace is full" in short.stderr


def test_the_program_can_record_and_label_a_part_of_itself_while_it_is_traced():
    code = """import vmmem
with vmmem.tracing.record() as trace, vmmem.tracing.label("mine"):
    vmmem.empty(12345, "uint8")
print([buffer.label for buffer in trace if buffer.size == 12345])
vmmem.empty(54321, "uint8")
"""
    assert command("run", "--trace", "run.csv", "-c", code).stdout == "['mine']\n"
    labels = {buffer.size: buffer.label for buffer in load("run.csv")}
    assert (labels[12345], labels[54321]) == ("mine", "")


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", "None None 5.0"),
        ("--limit 1GiB --cache-limit 8MiB --decay 0.25", f"{2**30} {2**23} 0.25"),
        ("--cache-limit none --decay none", "None None None"),
    ],
)
def test_the_options_set_the_manager_s_pool(options, settings):
    code = """import vmmem
pool = vmmem.MemoryManager().get_allocator("cpu")
print(pool.limit, pool.cache_limit, pool.decay)
"""
    assert command("run", *options.split(), "-c", code).stdout == settings + "\n"


def test_a_host_library_that_cannot_be_hooked_is_reported_and_still_runs():
    Path("onnxruntime.py").write_text("__version__ = '0.5'")
    Path("program.py").write_text("import onnxruntime; print('ran')")
    result = command("run", "program.py")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "ONNX Runtime 0.5 is not supported" in result.stderr
    assert "onnxruntime not hooked" in result.stderr
