"""JAX, without jit: tanh, softmax and concatenate, on 600 to 1,800 rows of 2,048."""

import jax
import jax.numpy as jnp
import numpy as np

# Otherwise a second thread does the work, and the peak depends on how far behind it falls.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def run() -> float:
    random = np.random.default_rng(2)
    total = 0.0
    for rows in 1200, 600, 1800, 900, 1500:
        x = jnp.asarray(random.random((rows, 2048), np.float32))
        for step in range(1, 5):
            hidden = jnp.tanh(x * step)
            weights = jax.nn.softmax(hidden)
            both = jnp.concatenate([hidden, weights], axis=1)
            total += float(both.max(axis=1).sum())
    return total
