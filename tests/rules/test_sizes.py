"""Products, convolutions and scatters beyond the sizes at which MPSGraph goes wrong, and who gets their cures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu
from support.forms import assert_repair_is_equal, draw, fired, hazards_of, repaired, shaped

from metalsafe.compat.names import enable_x64
from metalsafe.rewrites.rules import large_convolutions

rng = np.random.default_rng(0)
ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))


def positive(*shape):
    return abs(draw(rng, shape))


@pytest.mark.parametrize(
    ("chip", "rules"),
    [(None, {"sum_in_runs"}), (2, {"sum_in_runs"}), (3, set()), (4, set()), (5, {"batched_product_in_float32"})],
)
def test_a_chip_gets_only_its_own_cures(chip, rules):
    x = shaped(2, 16, 40_000, dtype=jnp.bfloat16)
    assert fired(repaired(lambda x, y: jnp.einsum("bik,bjk->bij", x, y), x, x, chip=chip)) == rules


@pytest.mark.parametrize(("macos", "cured"), [(None, True), (14, True), (15, True), ((15, 1), True), ((15, 2), False)])
def test_a_defect_can_end_with_a_minor_release(macos, cured):
    assert ("sort_as_vector" in fired(repaired(jnp.argsort, shaped(1, 5), macos=macos))) == cured


@pytest.mark.parametrize(("rows", "terms"), [(16, 32_766), (15, 10**6)])
def test_a_product_below_the_trigger_stays_as_it_is(rows, terms):
    result = repaired(jnp.matmul, shaped(rows, terms), shaped(terms, 64))
    assert [op.name for op in result.block.ops] == ["dot_general"]


def test_long_sums_in_any_layout():
    def function(x, y, z):
        return jnp.einsum("kbi,jbk->bij", x, y), jnp.einsum("aib,baj->ij", z, z.transpose(2, 0, 1))

    assert_repair_is_equal(
        function, positive(70_001, 2, 16), positive(17, 2, 70_001), positive(3, 16, 11_001), rule="sum_in_runs"
    )


def convolution(strides, padding="VALID", **options):
    return functools.partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **options)


def with_gradients(function):
    return lambda x, w: (function(x, w), jax.grad(lambda x, w: jnp.square(function(x, w)).sum(), (0, 1))(x, w))


LONG_FILTERS = [
    (with_gradients(convolution([2], "SAME")), positive(2, 2, 700), positive(3, 2, 300)),
    (
        with_gradients(convolution([1], rhs_dilation=[2], feature_group_count=2)),
        positive(2, 4, 900),
        positive(2, 2, 259),
    ),
    (
        convolution([1, 3], dimension_numbers=("NHWC", "HWIO", "NHWC")),
        positive(1, 520, 262, 1),
        positive(256, 257, 1, 1),
    ),
]


@pytest.mark.parametrize("form", LONG_FILTERS, ids=["strided", "dilated groups", "two long axes"])
def test_long_filters(monkeypatch, form):
    monkeypatch.setattr(large_convolutions, "_COPIED", 20_000)  # so that it takes a loop
    assert_repair_is_equal(*form, rule="filter_as_channels")


def test_a_nan_reaches_no_further_than_the_filter():
    signal = positive(2000)
    signal[900] = np.nan
    assert_repair_is_equal(jnp.convolve, signal, positive(300), rule="filter_as_channels")


def test_long_signals_large_batches_and_many_groups():
    def function(signal, batch, wide, w):
        grouped = lax.conv_general_dilated(
            wide, wide.reshape(-1, 1, 2), [1], "VALID", feature_group_count=wide.shape[1]
        )
        return with_gradients(convolution([2], "SAME"))(signal, w)[0], convolution([1])(batch, w), grouped

    arguments = positive(2, 1, 140_001), positive(70_000, 1, 4), positive(1, 66_000, 2), positive(2, 1, 3)
    assert_repair_is_equal(function, *arguments, rule="convolve_in_frames", macos=14)


@pytest.mark.parametrize("macos", [14, 27])
def test_the_other_rules_own_output_is_cured(macos):
    def function(tall, images, signals, counts):
        pooled = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 2, 1), (1,) * 5, "SAME").sum())
        return (
            tall.T @ (tall > 0).astype(tall.dtype),
            (tall > 0).T @ (tall > 1),
            jnp.cumprod(tall, 0),
            jnp.cumsum(images, 1),
            pooled(images[..., None]),
            with_gradients(convolution([1], "SAME"))(signals, signals[:2, :, :5]),
            jnp.fft.rfft(signals[0]).real,
            jnp.zeros(4, bool).at[counts].max(counts > 9),
            jax.ops.segment_sum(jnp.stack([counts] * 3, 1), counts, 5),
        )

    shapes = shaped(70_000, 16), shaped(1, 70, 256, 256), shaped(2, 1, 70_000), shaped(600_000, dtype=np.int32)
    assert hazards_of(function, *shapes, macos=macos) == []


def test_crowded_scatters_of_any_form():
    def function(x, i, u):
        return x.at[i].add(u), jax.vmap(lambda x, i: x.at[i].add(1, mode="clip"), 1)(x, jnp.stack([i, -i], 1))

    positions = rng.integers(-5, 5, 300_000).astype(np.int8)
    assert_repair_is_equal(
        function, draw(rng, (3, 2), np.int32), positions, draw(rng, (300_000, 2), np.int32), rule="spread_over_copies"
    )


@pytest.mark.parametrize("rows", [1000, 30_000])
def test_updates_that_crowd_on_a_few_rows_of_many(rows):
    tokens = rng.integers(-rows - 50, rows + 50, (16, 4096)).astype(np.int32)
    tokens[:, 2500:], tokens[:, :2500:2] = 0, rows - 1  # padding, and a token that recurs with a period
    whole_numbers = np.round(4 * draw(rng, (*tokens.shape, 16)))
    form = lambda x, i, u: x.at[i].add(u), np.round(draw(rng, (rows, 16))), tokens, whole_numbers
    assert "spread_over_copies" in fired(repaired(*form))
    assert_same_on_gpu(*form)


def test_crowded_columns_and_overlapping_windows():
    def function(x, i, u):
        windows = lax.scatter_add(x.ravel(), i[:, None], u.T, lax.ScatterDimensionNumbers((1,), (), (0,)))
        return x.at[:, i].add(u), windows, x.at[i % 32, i].add(u[0], mode="clip")

    positions = rng.integers(-3, 2200, 20_000) * (rng.random(20_000) < 0.3)
    arguments = draw(rng, (32, 2100), np.int32), positions.astype(np.int32), draw(rng, (32, 20_000), np.int32)
    assert_repair_is_equal(function, *arguments, rule="spread_over_copies")


def test_a_scatter_that_cannot_be_crowded_stays_as_it_is():
    def function(x, i, u):
        fixed = lax.scatter_add(x, np.arange(20_000, dtype=np.int32)[:, None] % 5000, u, ROWS)
        return fixed, x.at[i].add(u, unique_indices=True), x.at[i[:9000]].add(u[:9000])

    result = repaired(function, shaped(5000, 64), shaped(20_000, dtype=np.int32), shaped(20_000, 64))
    assert "spread_over_copies" not in fired(result)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_minima_and_maxima_are_exact(dtype):
    def function(x, i, u):
        return x.at[i].max(u), x.at[i].min(u, mode="clip")

    updates = draw(rng, (40, 2), dtype)
    updates[20:] = updates[:20] ^ dtype(1)  # equal but for the last digit
    with enable_x64(True):
        arguments = draw(rng, (6, 2), dtype), np.tile(rng.integers(-8, 8, 20), 2), updates
        rule = "compete_digit_by_digit" if updates.itemsize == 8 else "compete_in_float32"
        assert_repair_is_equal(function, *arguments, rule=rule, macos=14)


def test_integers_are_set_bit_for_bit():
    def function(x, i, key):
        keys = lax.scan(lambda key, _: tuple(jax.random.split(key)), key, length=3)[1]
        constants = jnp.zeros(3, np.int32).at[1:].set(np.int32([0x7F800001, -1]))  # NaNs, as floats
        return x.at[i].set(x[:2]), lax.dynamic_update_slice(x, x[3:], i), keys, constants

    assert_same_on_gpu(function, draw(rng, (5, 2), np.int64), np.int32([1, 4]), np.uint32([0, 42]), x64=True)
