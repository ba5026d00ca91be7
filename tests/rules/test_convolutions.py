import collections
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.compare import assert_same_on_gpu
from support.forms import assert_forms, draw, looped, plugin_operations

USUAL = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")]
LIKE_GRADIENTS = [
    ("NHWC", "HWOI", "NHWC"),
    ("NCHW", "IOHW", "NCHW"),
    ("CHWN", "IHWO", "HWNC"),
    ("CNHW", "IOHW", "CNHW"),
]


def random_convolution(rng, rank, dtype=np.float32, layouts=None):
    def each(*choices):
        return [int(rng.choice(choices)) for _ in range(rank)]

    letters = "HWDE"[:rank]
    if layouts:
        layout = layouts[rng.integers(len(layouts))]
    else:
        layout = tuple("".join(rng.permutation([*pair, *letters])) for pair in ("NC", "OI", "NC"))
    features, batches = [(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)][rng.integers(5)]
    kernel, dilation = each(1, 2, 3), each(1, 1, 2)
    sizes = [(k - 1) * step + extra for k, step, extra in zip(kernel, dilation, each(3, 4))]
    plain = rng.random() < 0.5
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=each(1, 2, 3) if rng.random() < 0.6 else each(1),
        padding=list(zip(*(each(0, 1) if plain else each(-1, 0, 1, 3) for _ in range(2)))),
        lhs_dilation=each(1) if plain else each(1, 2),
        rhs_dilation=dilation,
        dimension_numbers=layout,
        feature_group_count=features,
        batch_group_count=batches,
    )
    x = {"N": 2 * batches, "C": 2 * features, **dict(zip(letters, sizes))}
    w = {"O": 2 * features * batches, "I": 2, **dict(zip(letters, kernel))}
    return convolve, draw(rng, [x[c] for c in layout[0]], dtype), draw(rng, [w[c] for c in layout[1]], dtype)


def with_gradients(convolve, x, w):
    def all_three(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, pull_back(jnp.sin(y))

    return all_three, x, w


@pytest.mark.parametrize(("rank", "count"), [(0, 3), (1, 5), (2, 6), (3, 3), (4, 1)])
def test_any_layout_and_its_gradients(rank, count, seed=0):
    rng = np.random.default_rng([seed, rank])
    assert_forms([with_gradients(*random_convolution(rng, rank)) for _ in range(count)], slack=3)


def test_layouts_that_the_plugin_has_operations_for(seed=0):
    rng = np.random.default_rng(seed)
    forms = [with_gradients(*random_convolution(rng, 2, layouts=USUAL)) for _ in range(8)]
    assert_forms(forms + [random_convolution(rng, 2, layouts=LIKE_GRADIENTS) for _ in range(12)], slack=3)


def test_a_kernel_reversed_along_any_axes():
    rng = np.random.default_rng(1)

    def convolve(axes, x, w):
        return lax.conv_general_dilated(x, lax.rev(w, axes), (1, 1), "SAME", dimension_numbers=LIKE_GRADIENTS[0])

    x, w = draw(rng, (2, 4, 4, 2)), draw(rng, (3, 3, 2, 2))
    assert_forms([(partial(convolve, axes), x, w) for axes in [(0,), (1,), (0, 1), (1, 0), (2, 3), (0, 2), (0, 1, 3)]])


def test_integers_are_exact(seed=0):
    rng = np.random.default_rng(seed)
    types = [(0, np.int32), (1, np.int64), (2, np.int32), (2, np.uint8), (3, np.int16), (1, bool)]
    assert_forms([random_convolution(rng, rank, dtype) for rank, dtype in types], x64=True)


def test_mixed_types_vmap_and_loops():
    rng = np.random.default_rng(2)
    convolve = partial(lax.conv, window_strides=(2, 1), padding="SAME")
    shapes = (2, 3, 6, 5), (4, 3, 3, 2)
    types = [(np.int8, np.int32), (np.int8, np.float32), (jnp.bfloat16, np.float32), (np.float16, np.float16)]
    forms = [(partial(convolve, preferred_element_type=b), *(draw(rng, s, a) for s in shapes)) for a, b in types]
    gradients, x, w = with_gradients(convolve, *(draw(rng, shape) for shape in shapes))
    assert_forms([*forms, (looped(gradients), x, w), (jax.vmap(gradients), np.stack([x, -x]), np.stack([w, w * w]))])


def test_padding_that_crops_the_whole_input():
    rng = np.random.default_rng(3)
    convolve = partial(lax.conv_general_dilated, window_strides=(1, 1), padding=[(-3, 5), (0, 0)])
    assert_same_on_gpu(*with_gradients(convolve, draw(rng, (1, 2, 3, 3)), draw(rng, (2, 2, 2, 2))))


@pytest.mark.parametrize(("size", "stride", "extra"), [(3, 1, 0), (3, 2, 0), (1, 2, 2)])
def test_an_ordinary_layer_keeps_the_native_operations(size, stride, extra):
    convolve = partial(
        lax.conv_general_dilated, window_strides=(stride,) * 2, padding="SAME", dimension_numbers=USUAL[0]
    )
    form = with_gradients(convolve, np.ones((2, 8, 8, 3), np.float32), np.ones((size, size, 3, 4), np.float32))
    counts = collections.Counter(plugin_operations(*form))
    assert counts["conv_2d"] == counts["conv_2d_data_gradient"] == counts["conv_2d_weights_gradient"] == 1
    assert counts.total() - counts["reverse"] <= 4 + extra
