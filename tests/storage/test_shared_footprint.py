"""A small run of benchmarks/executor_sharing.py."""

import ast

from support import ROOT, run_python


def test_four_workers_hold_one_copy_and_one_descriptor_each():
    program = f"""
        sys.path.append({str(ROOT / "benchmarks")!r})
        import executor_sharing as benchmark
        benchmark.SINGLE_MESSAGES = 10
        print(benchmark.measure(benchmark.shared_views, 64 * MIB, 1000, "fork"))
    """
    figures = ast.literal_eval(run_python(program))
    assert 60 < figures["pss"] < 96
    assert (figures["descriptors"], figures["holders_left"]) == (1, 0)
