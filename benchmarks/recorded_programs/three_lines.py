"""Three mistakes that hold memory. The comments tell the benchmark which lines to expect."""

import numpy as np
import torch


def first_rows() -> np.typing.NDArray[np.float64]:
    table = np.ones((4096, 4096))  # holds: a view pins its array
    return table[:2]


def train(steps: int) -> list[torch.Tensor]:
    weights, batch = torch.ones(256, 256, requires_grad=True), torch.ones(4096, 256)
    losses = []
    for _ in range(steps):
        hidden = torch.tanh(batch @ weights)  # holds: an autograd graph is kept
        losses.append(hidden.sum())
    return losses


def widest_gap(points: np.typing.NDArray[np.float64]) -> float:
    gaps = points[:, None] - points[None, :]  # holds: a broadcast makes the peak
    return float(gaps.max())


if __name__ == "__main__":
    kept = first_rows(), train(20)
    widest_gap(np.arange(6000.0))
