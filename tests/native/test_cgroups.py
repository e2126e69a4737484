"""Finding the control group's memory limit, in files that the tests write."""

import ctypes

import pytest
from support import GIB, ROOT, compile_c

NONE = 2**64 - 1
V1, V2 = "memory.limit_in_bytes", "memory.max"


@pytest.fixture(scope="module")
def memory_limit(tmp_path_factory):
    native, library = ROOT / "vmmem/native", tmp_path_factory.mktemp("cgroup") / "cgroup.so"
    sources = str(native / "support/cgroup.c"), native / "support/system_files.c"
    compile_c(sources[0], library, sources[1], f"-I{native}", "-shared", "-fPIC", link=False)
    function = ctypes.CDLL(str(library)).cgroup_memory_limit
    function.restype = ctypes.c_size_t
    return function


def mount(point, kind, options="rw", folder="/"):
    return f"30 25 0:26 {folder} {point} rw,nosuid shared:9 - {kind} cgroup {options}\n"


CASES = {
    "v1 alone": (
        "4:memory:/job\n",
        mount("/sys/fs/cgroup/memory", "cgroup", "rw,memory"),
        {f"sys/fs/cgroup/memory/job/{V1}": GIB},
        GIB,
    ),
    "v1 mounted with others, under any name": (
        "5:pids:/other\n4:cpu,memory,blkio:/job\n",
        mount("/cg/pids", "cgroup", "rw,pids") + mount("/cg/all", "cgroup", "rw,cpu,memory,blkio"),
        {f"cg/all/job/{V1}": GIB, f"cg/all/other/{V1}": 1, f"cg/pids/job/{V1}": 1},
        GIB,
    ),
    "v1 mounted with another, and not listed": (
        "4:memory,cpuset:/job\n",
        "",
        {f"sys/fs/cgroup/memory,cpuset/job/{V1}": GIB},
        GIB,
    ),
    "v1 under its usual link, and not listed": (
        "4:cpu,memory:/job\n",
        "",
        {f"sys/fs/cgroup/memory/job/{V1}": GIB},
        GIB,
    ),
    "a container that mounts its own group": (
        "4:cpu,memory:/docker/abc/worker\n",
        mount(r"/my\040cg", "cgroup", "rw,cpu,memory", folder="/docker/abc"),
        {f"my cg/{V1}": 2 * GIB, f"my cg/worker/{V1}": GIB},
        GIB,
    ),
    "a mount of another group": (
        "0::/docker/abcd\n",
        mount("/cg", "cgroup2", folder="/docker/abc"),
        {f"cg/{V2}": 1},
        NONE,
    ),
    "v2, limited by an ancestor": (
        "0::/a/b:c\n",
        "x" * 5000 + "\n" + mount("/sys/fs/cgroup", "cgroup2"),
        {f"sys/fs/cgroup/a/{V2}": GIB, f"sys/fs/cgroup/a/b:c/{V2}": "max"},
        GIB,
    ),
    "v2, and not listed": ("0::/\n", "", {f"sys/fs/cgroup/{V2}": GIB}, GIB),
    "a name that only contains the word": (
        "3:name=memory:/job\n2:cpu:/a:memory:/job\n",
        "",
        {f"sys/fs/cgroup/memory/job/{V1}": 1},
        NONE,
    ),
    "nothing at all": ("", "", {}, NONE),
}


@pytest.mark.parametrize(("groups", "mounts", "limits", "expected"), CASES.values(), ids=CASES)
def test_the_limit_is_found(memory_limit, tmp_path, groups, mounts, limits, expected):
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    for name, text in (files | {name: f"{limit}\n" for name, limit in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(bytes(tmp_path)) == expected
