import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import witness
from random_streams import Exercise
from support import MIB, ROOT, TESTS, library_sources, run

import vmmem


def test_random_work_on_four_streams_and_two_devices():
    Exercise(seed=0).run(100_000)


def test_threads_share_streams_and_one_tight_pool(gpu_allocator):
    gpu_allocator.limit = 24 * MIB
    streams = [vmmem.Stream(gpu_allocator.device) for _ in range(2)]

    def work(mark):
        for step in range(400):
            home, user = streams[step % 2], streams[step // 2 % 2]
            x = gpu_allocator.empty((step * 7919 % 600 + 1) ** 2 * 4, "uint8", stream=home)
            user.wait_for(home)
            x.record_stream(user)
            witness.queue_fill(x, mark, user)
            assert step % 5 or (x.numpy() == mark).all()
            if step % 97 == 0:
                gpu_allocator.release()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))
    gpu_allocator.release()
    assert gpu_allocator.stats()[:3] == (0, 0, 0)


@pytest.mark.sim
def test_the_random_test_fails_if_the_pool_ignores_its_events(tmp_path):
    native = shutil.copytree(ROOT / "vmmem/native", tmp_path / "native")
    source = native / "streams/pending.c"
    honest, hasty = "*reached = status == VMMEM_OK && *reached;", "*reached = true;"
    assert honest in source.read_text()
    source.write_text(source.read_text().replace(honest, hasty))
    mutant = tmp_path / "libvmmem.so.0"
    run(
        *("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", mutant, *library_sources(native)),
        *(f"-I{native}/include", "-fvisibility=hidden", "-Wl,-soname,libvmmem.so.0"),
    )
    result = subprocess.run(
        [sys.executable, TESTS / "cuda/random_streams.py", "20000"],
        env=os.environ | {"LD_PRELOAD": str(mutant), "PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "a block lost its contents" in result.stderr
