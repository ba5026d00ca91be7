"""The small program that the doctor runs in a child process, with the bridge if that is needed, but with no rules."""


def try_jax() -> tuple[str, bool]:
    """JAX's default platform, and whether the result is right."""
    import jax  # here, so that its failure is an answer
    import numpy as np

    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    y = jax.jit(lambda x: x @ x + 1)(x)
    return jax.default_backend(), np.array_equal(y, x @ x + 1)
