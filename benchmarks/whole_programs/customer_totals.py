"""pandas: groups 2 million orders by customer, merges the totals back, and sorts."""

import numpy as np
import pandas as pd

ROWS = 2_000_000


def run() -> float:
    random = np.random.default_rng(3)
    orders = pd.DataFrame(
        {
            "customer": random.integers(0, 100_000, ROWS),
            "quantity": random.integers(1, 10, ROWS),
            "price": random.random(ROWS) * 100,
        }
    )
    orders["amount"] = orders["quantity"] * orders["price"]
    totals = orders.groupby("customer", as_index=False).agg(total=("amount", "sum"))
    merged = orders.merge(totals, on="customer")
    merged["share"] = merged["amount"] / merged["total"]
    return float(merged.sort_values("share").tail(1000)["amount"].sum())
