"""Workers multiply by one copy of some weights, and write their results in place."""

import multiprocessing

import numpy as np

import vmmem


def apply_layer(weights: vmmem.NDArray, result: vmmem.NDArray, value: float) -> None:
    np.matmul(np.asarray(weights), np.full(512, value, "float32"), out=np.asarray(result))


def main() -> None:
    weights = vmmem.Storage.shared(512 * 512 * 4).alloc_ndarray(0, (512, 512), "float32")
    weights.copyfrom(np.eye(512, dtype="float32"))
    results = vmmem.Storage.shared(3 * 512 * 4).alloc_ndarray(0, (3, 512), "float32")

    with multiprocessing.Pool(2) as pool:
        pool.starmap(apply_layer, [(weights, results[row], row + 1.0) for row in range(3)])
    print(np.asarray(results)[:, 0])  # [1. 2. 3.]


if __name__ == "__main__":
    main()
