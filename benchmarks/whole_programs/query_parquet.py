"""PyArrow: writes a million trips to Parquet, reads them back, groups, joins and sorts."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

ROWS, DRIVERS = 1_000_000, 50_000


def write_trips(path: Path) -> None:
    random = np.random.default_rng(6)
    cities = pa.array([f"city {number}" for number in range(500)])
    columns = {
        "driver": random.integers(0, DRIVERS, ROWS),
        "city": cities.take(random.integers(0, len(cities), ROWS)),
        "distance": random.exponential(5, ROWS),
        "fare": random.random(ROWS) * 50,
    }
    pq.write_table(pa.table(columns), path)


def run() -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trips.parquet")
        write_trips(path)
        trips = pq.read_table(path)
    earnings = trips.group_by("driver").aggregate([("fare", "sum")])
    ranked = trips.join(earnings, "driver").sort_by([("distance", "descending")])
    return float(pc.sum(ranked["fare_sum"][:1000]).as_py())
