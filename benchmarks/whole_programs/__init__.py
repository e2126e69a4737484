"""Ordinary programs that know nothing of vmmem, for bench_whole_programs.py.

Each module has a function ``run``, which makes its own input, does the work, and returns a number
that depends on the results. Importing this package imports none of them.
"""

PROGRAMS = {
    "opencv": "find_edges",
    "jax": "eager_layers",
    "pandas": "customer_totals",
    "pytorch": "train_transformer",
    "sklearn": "classify_texts",
    "pyarrow": "query_parquet",
}
"""The module of each program."""
