from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.forms import assert_forms, draw, looped, plugin_operations, special

from metalsafe.rewrites.algorithms.folds import MONOIDS, identity


def random_window(rng, rank, plain=False):
    """A shape, and the last arguments of `lax.reduce_window`."""

    def each(*choices):
        return [int(rng.choice(choices)) if used else choices[0] for used in active]

    active = rng.random(rank) < (0.8 if rank < 4 else 0.5)
    sizes, dilation = each(1, 2, 2, 3), each(1) if plain else each(1, 1, 2)
    shape = [(size - 1) * step + int(rng.integers(3, 5)) for size, step in zip(sizes, dilation)]
    padding = list(zip(*(each(0, 1) if plain else each(0, 0, 1, 2, -1) for _ in range(2))))
    return shape, (sizes, each(1, 2), padding, each(1) if plain else each(1, 1, 1, 2), dilation)


def pool(monoid, window):
    return lambda x: lax.reduce_window(x, identity(monoid, x.dtype), MONOIDS[monoid], *window)


def tangent_and_gradient(function):
    def both(x):
        weights = jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)
        y, tangent = jax.jvp(function, (x,), (weights,))
        return tangent, jax.vjp(function, x)[1](1 + jnp.arange(y.size, dtype=x.dtype).reshape(y.shape) % 7)

    return both


@pytest.mark.parametrize("monoid", ["add", "max", "min", "mul"])
def test_pooling_of_any_rank_and_type(monoid, seed=0):
    rng = np.random.default_rng([seed, *monoid.encode()])
    forms = []
    for rank, dtype in [(1, "f4"), (2, "i4"), (3, "f4"), (4, "f4"), (4, "u1"), (5, "f4"), (0, "f4")]:
        shape, window = random_window(rng, rank)
        forms.append((pool(monoid, window), draw(rng, shape, dtype)))
        if dtype == "f4":
            forms.append((pool(monoid, window), special(rng, shape)))
    assert_forms(forms, slack=10)  # most sums of a dilated array are 0, which leaves the others no scale


@pytest.mark.parametrize("monoid", ["add", "max", "min"])
def test_derivatives(monoid, seed=0):
    rng = np.random.default_rng([seed, *monoid.encode()])
    forms = []
    for rank, values in [(1, special), (2, draw), (4, special), (5, draw)]:
        shape, window = random_window(rng, rank, plain=True)
        both = tangent_and_gradient(pool(monoid, window))
        # Which of several equal elements gives the tangent of a window over several axes varies with the JAX release.
        function = (lambda x, both=both: both(x)[1]) if rank == 4 else both
        forms.append((function, values(rng, shape)))
    assert_forms(forms)


def test_custom_bodies_see_the_initial_value_once_and_no_padding(seed=0):
    rng = np.random.default_rng(seed)

    def largest_and_label(a, b):
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] >= b[0], a[1], b[1])

    forms = []
    for body in (lax.add, lax.max, jnp.logaddexp, lambda a, b: a / 2 + b * b):
        shape, window = random_window(rng, 2)
        forms.append((partial(lambda f, w, x, c: lax.reduce_window(x, c, f, *w), body, window), draw(rng, shape), 1.5))

    def labelled(x, labels):
        return lax.reduce_window((x, labels), (-np.inf, -1), largest_and_label, (7, 6), (2, 1), "SAME")

    assert_forms([*forms, (labelled, draw(rng, (9, 8)).round(), draw(rng, (9, 8), np.int32))])


def test_long_windows_bools_halves_and_loops():
    rng = np.random.default_rng(1)
    same = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
    image = draw(rng, (2, 5, 6, 2))
    assert_forms(
        [
            *((pool("add", ([size], [3], "SAME", [1], [2])), draw(rng, 300, np.int32)) for size in (4, 7, 12, 101)),
            *((pool(monoid, same), image > 0) for monoid in ("max", "min")),
            *((pool(monoid, same), image.astype(np.float16)) for monoid in ("add", "max")),
            (lambda x: pool("max", same)(jax.nn.relu(x)), special(rng, image.shape)),
            (lambda x: pool("max", ([2], [1], [(3, 0)]))(abs(x)), draw(rng, 4)),
            (pool("max", same), np.where(image > 1, np.finfo("f4").min, -np.inf).astype("f4")),
            (tangent_and_gradient(pool("max", same)), -abs(image)),
            (tangent_and_gradient(lambda x: pool("max", (*same[:2], "VALID"))(jnp.pad(x, 1))), -abs(image)),
            (looped(tangent_and_gradient(pool("max", same))), -abs(image)),
        ]
    )


def test_pooling_after_relu_needs_no_padding_of_its_own():
    max_pool = pool("max", ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"))
    names = plugin_operations(lambda x: max_pool(jax.nn.relu(x)), np.ones((1, 8, 8, 2), np.float32))
    assert names.count("pooling_max") == 2  # the second looks for NaN
    assert "pad" not in names
