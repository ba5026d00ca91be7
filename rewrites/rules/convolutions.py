"""Convolutions. Each rule takes one step towards a form that the plugin computes right."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.folding import may_fold_to
from metalsafe.ir.nodes import Op, is_float
from metalsafe.rewrites.algorithms.axes import grouped, padded, split_axis, strided
from metalsafe.rewrites.registry import Example, Match, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.samples import floats, ints

rule = rules_of("Convolutions")

Layout = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def _layout(*names: str) -> Layout:
    return tuple(lax.conv_dimension_numbers((1,) * 4, (1,) * 4, names))  # type: ignore[return-value]


# The plugin tells its three 2-D operations apart by these layouts, and mistakes many others for one of them.
_CHANNELS_LAST = _layout("NHWC", "HWIO", "NHWC")
_FORWARD = _layout("NCHW", "OIHW", "NCHW"), _CHANNELS_LAST
_INPUT_GRADIENT = _layout("NCHW", "IOHW", "NCHW"), _layout("NHWC", "HWOI", "NHWC")
WEIGHT_GRADIENT = _layout("CNHW", "IOHW", "CNHW"), _layout("CHWN", "IHWO", "HWNC")


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The parameters of `conv_general_dilated`, in its order."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: Layout  # the batch, feature and spatial axes of the input, the kernel and the result
    feature_group_count: int
    batch_group_count: int
    precision: Any

    @staticmethod
    def of(op: Op) -> "Convolution":
        return Convolution(*(op.params[field.name] for field in dataclasses.fields(Convolution)))

    def __call__(self, x: Any, w: Any, **changes: Any) -> Any:
        options = vars(self) | changes
        options["dimension_numbers"] = lax.ConvDimensionNumbers(*options["dimension_numbers"])
        return lax.conv_general_dilated(x, w, **options)

    @property
    def rank(self) -> int:
        return len(self.window_strides)

    def on_axes(self, axes: list[int | None]) -> "Convolution":
        """With channels first, on these of its spatial axes. None adds one that does nothing."""

        def pick(items: tuple[Any, ...], neutral: Any) -> tuple[Any, ...]:
            return tuple(neutral if axis is None else items[axis] for axis in axes)

        order = tuple(range(len(axes) + 2))
        steps = {name: pick(getattr(self, name), 1) for name in ("window_strides", "lhs_dilation", "rhs_dilation")}
        return self.but(padding=pick(self.padding, (0, 0)), dimension_numbers=(order,) * 3, **steps)

    def but(self, **changes: Any) -> "Convolution":
        return dataclasses.replace(self, **changes)

    def channels_first(self, x: Any, w: Any) -> tuple[Any, Any]:
        return x.transpose(self.dimension_numbers[0]), w.transpose(self.dimension_numbers[1])

    def in_own_layout(self, result: Any) -> Any:
        return result.transpose(np.argsort(self.dimension_numbers[2]).tolist())

    def reaches(self, kernel_shape: tuple[int, ...]) -> list[int]:
        """How far the kernel's last element is from its first, on each spatial axis."""
        return [(kernel_shape[axis] - 1) * step for axis, step in zip(self.dimension_numbers[1][2:], self.rhs_dilation)]


def _on_spatial_axes(spec: tuple[int, ...], items: Any, neutral: Any) -> list[Any]:
    return [items[spec.index(axis) - 2] if axis in spec[2:] else neutral for axis in range(len(spec))]


def _is_input_gradient(op: Op) -> bool:
    """Whether the plugin's own gradient operation serves, at least once the padding is within the kernel's reach."""
    conv = Convolution.of(op)
    plain = conv.window_strides == (1, 1) and conv.feature_group_count == conv.batch_group_count == 1
    if not plain or conv.dimension_numbers not in _INPUT_GRADIENT or not is_float(op.output.dtype):
        return False
    sizes = [op.output.shape[axis] for axis in conv.dimension_numbers[2][2:]]
    spans = zip(conv.padding, conv.reaches(op.inputs[1].shape), sizes)
    return all(low <= reach and high - reach < size for (low, high), reach, size in spans)


def is_weight_gradient(op: Op) -> bool:
    conv = Convolution.of(op)
    if conv.dimension_numbers not in WEIGHT_GRADIENT or conv.feature_group_count > 1:
        return False
    # A stride that leaves input over must not make room for another element of the kernel.
    sizes = [op.inputs[0].shape[axis] for axis in conv.dimension_numbers[0][2:]]
    spans = zip(sizes, conv.padding, conv.reaches(op.inputs[1].shape), conv.window_strides, conv.rhs_dilation)
    return all((size + low + high - reach - 1) % stride < step for size, (low, high), reach, stride, step in spans)


def _if(condition: bool, op: Op) -> Match | None:
    return Match(conv=Convolution.of(op)) if condition else None


def _sample(
    layout: str = "NHWC HWIO NHWC", strides: tuple[int, ...] = (1, 1), padding: Any = "VALID", **more: Any
) -> Any:
    options = {"window_strides": strides, "padding": padding, "dimension_numbers": tuple(layout.split())}
    return functools.partial(lax.conv_general_dilated, **options, **more)


_IMAGE_AND_KERNEL = floats(2, 4, 4, 3), floats(2, 2, 3, 3)
_ORDINARY = Example(_sample(), *_IMAGE_AND_KERNEL)


@plain_defect(
    "conv_general_dilated", symptom="misplaces the input gradient of a stride that leaves rows over", source="compiler"
)
def input_gradient_with_unused_rows(op: Op) -> Match | None:
    conv = Convolution.of(op)
    beyond = any(high > reach for (_, high), reach in zip(conv.padding, conv.reaches(op.inputs[1].shape)))
    return _if(beyond and _is_input_gradient(op), op)


def _input_gradient(x: Any, w: Any) -> Any:
    return jax.grad(lambda x: jnp.sin(_sample(strides=(2, 2))(x, w)).sum())(x)


@rule(
    input_gradient_with_unused_rows,
    evidence="compiler",
    example=Example(_input_gradient, floats(1, 6, 6, 2), floats(3, 3, 2, 2)),
    near_miss=Example(_input_gradient, floats(1, 5, 5, 2), floats(3, 3, 2, 2)),
)
def append_unused_rows(x: Any, w: Any, *, conv: Convolution) -> Any:
    """The input gradient is computed for the rows that the convolution read, and padded with zeros for the others."""
    reaches = conv.reaches(w.shape)
    within = tuple((low, min(high, reach)) for (low, high), reach in zip(conv.padding, reaches))
    rest = [(0, max(high - reach, 0)) for (_, high), reach in zip(conv.padding, reaches)]
    return padded(conv(x, w, padding=within), 0, _on_spatial_axes(conv.dimension_numbers[2], rest, (0, 0)))


@plain_defect(
    "conv_general_dilated",
    symptom="takes any reversal of an HWOI or IOHW kernel for one of both spatial axes",
    source="compiler",
)
def kernel_reversed_otherwise(op: Op) -> bool:
    kernel, spatial = op.inputs[1], op.params["dimension_numbers"].rhs_spec[2:]
    if (flip := kernel.made_by("rev")) and set(flip.params["dimensions"]) == set(spatial):
        kernel = flip.inputs[0]
    return _is_input_gradient(op) and may_fold_to("rev", kernel)


@rule(
    kernel_reversed_otherwise,
    evidence="compiler",
    example=Example(lambda x, w: _sample("NHWC HWOI NHWC")(x, lax.rev(w, [0])), *_IMAGE_AND_KERNEL),
    near_miss=Example(lambda x, w: _sample("NHWC HWOI NHWC")(x, lax.rev(w, [0, 1])), *_IMAGE_AND_KERNEL),
)
def barrier_on_reversed_kernel(x: Any, w: Any, *, original: Any) -> Any:
    """A kernel that is reversed along other axes than in an input gradient goes through a barrier."""
    return original(x, lax.optimization_barrier(w))


@plain_defect(
    "conv_general_dilated",
    symptom="reads negative padding as a huge number, and dilates an input by overwriting a shared constant",
    source="M3",
)
def convolution_crops_or_dilates(op: Op) -> Match | None:
    conv = Convolution.of(op)
    unusual = any(min(pair) < 0 for pair in conv.padding) or any(step > 1 for step in conv.lhs_dilation)
    return _if(unusual and not _is_input_gradient(op), op)


@rule(
    convolution_crops_or_dilates,
    evidence="mac",
    again=True,
    example=Example(_sample(padding=((-1, 0), (1, -1))), *_IMAGE_AND_KERNEL),
    near_miss=_ORDINARY,
)
def pad_before_convolution(x: Any, w: Any, *, conv: Convolution) -> Any:
    """Negative padding and `lhs_dilation` become a slice and an interior pad of the input."""
    spec = conv.dimension_numbers[0]
    before = [pair if min(pair) < 0 else (0, 0) for pair in conv.padding]
    x = padded(x, 0, _on_spatial_axes(spec, before, (0, 0)), _on_spatial_axes(spec, conv.lhs_dilation, 1))
    rest = tuple((0, 0) if min(pair) < 0 else pair for pair in conv.padding)
    return conv(x, w, padding=rest, lhs_dilation=(1,) * conv.rank)


@plain_defect("conv_general_dilated", symptom="refuses batch groups outside a 2-D weight gradient", source="M3")
def batch_groups(op: Op) -> Match | None:
    return _if(op.params["batch_group_count"] > 1 and not (is_float(op.output.dtype) and is_weight_gradient(op)), op)


@rule(
    batch_groups,
    evidence="compiler",
    example=Example(_sample(batch_group_count=2), floats(4, 4, 4, 3), floats(2, 2, 3, 6)),
    near_miss=_ORDINARY,
)
def batch_groups_as_features(x: Any, w: Any, *, conv: Convolution) -> Any:
    """The groups of the batch are moved into the features, where they are feature groups."""
    x, w = conv.channels_first(x, w)
    x = grouped(split_axis(x, 0, conv.batch_group_count), [1], [0, 2], *([axis + 3] for axis in range(conv.rank)))
    plain = conv.on_axes([*range(conv.rank)])
    return conv.in_own_layout(plain(x, w, feature_group_count=conv.batch_group_count, batch_group_count=1))


@plain_defect(
    "conv_general_dilated",
    symptom="refuses a convolution of integers, over four or more axes, or with groups over three",
    source="M3",
)
def convolution_unsupported(op: Op) -> Match | None:
    conv = Convolution.of(op)
    most = 0 if not is_float(op.output.dtype) else 2 if conv.feature_group_count > 1 else 3
    return _if(conv.rank > most or not conv.rank, op)


@rule(
    convolution_unsupported,
    evidence="compiler",
    again=True,
    example=Example(_sample(), ints(2, 4, 4, 3, below=2**15), ints(2, 2, 3, 3, below=2**15)),
    near_miss=_ORDINARY,
)
def convolve_by_kernel_rows(x: Any, w: Any, *, conv: Convolution, out: Any) -> Any:
    """A convolution becomes a sum, over one axis of its kernel, of convolutions without that axis.

    With no spatial axis left it is a dot, and so exact for integers.
    """
    x, w = conv.channels_first(x, w)
    if not conv.rank:
        x, w = split_axis(x, 1, conv.feature_group_count), split_axis(w, 0, conv.feature_group_count)
        return conv.in_own_layout(grouped(lax.dot_general(x, w, (([2], [2]), ([1], [0])), conv.precision), [1], [0, 2]))
    axis = min(range(conv.rank), key=lambda axis: w.shape[axis + 2])
    lower = conv.on_axes([other for other in range(conv.rank) if other != axis])
    stride, dilation = conv.window_strides[axis], conv.rhs_dilation[axis]
    count = out.shape[conv.dimension_numbers[2][axis + 2]]
    if is_float(x.dtype):
        x, w = x.astype(np.float32), w.astype(np.float32)
    x = padded(jnp.moveaxis(x, axis + 2, 0), 0, [conv.padding[axis]] + [(0, 0)] * (x.ndim - 1))
    w = jnp.moveaxis(w, axis + 2, 0)

    def term(rows: Any, kernel: Any) -> Any:
        return lower(strided(rows, 0, 0, count, stride).reshape(-1, *x.shape[2:]), kernel)

    def add_row(total: Any, row: tuple[Any, Any]) -> tuple[Any, None]:
        return total + term(lax.dynamic_slice_in_dim(x, row[0], (count - 1) * stride + 1), row[1]), None

    if math.prod((len(w), *w.shape[3:])) <= 4 or (is_float(x.dtype) and len(w) <= 3 and conv.rank <= 4):
        total = functools.reduce(jnp.add, (term(x[i * dilation :], w[i]) for i in range(len(w))))
    else:
        zeros = jnp.zeros_like(jax.eval_shape(term, x, w[0]))
        total, _ = lax.scan(add_row, zeros, (lax.iota(np.int32, len(w)) * dilation, w))
    return conv.in_own_layout(jnp.moveaxis(split_axis(total, 0, count), 0, axis + 2)).astype(out.dtype)


@plain_defect("conv_general_dilated", symptom="refuses a 1-D convolution with groups", source="compiler")
def groups_in_one_dimension(op: Op) -> Match | None:
    return _if(len(op.params["window_strides"]) == 1 and op.params["feature_group_count"] > 1, op)


@rule(
    groups_in_one_dimension,
    evidence="compiler",
    example=Example(_sample("NWC WIO NWC", (1,), feature_group_count=4), floats(2, 6, 4), floats(3, 1, 4)),
    near_miss=Example(_sample("NWC WIO NWC", (1,)), floats(2, 6, 4), floats(3, 4, 4)),
)
def convolve_with_unit_axis(x: Any, w: Any, *, conv: Convolution) -> Any:
    """A grouped 1-D convolution becomes a 2-D one of height 1."""
    x, w = (z.reshape(*z.shape[:2], 1, -1) for z in conv.channels_first(x, w))
    return conv.in_own_layout(conv.on_axes([None, 0])(x, w).squeeze(2))


@plain_defect("conv_general_dilated", symptom="mistakes or ignores most layouts of a 2-D convolution", source="M3")
def convolution_layout(op: Op) -> Match | None:
    conv = Convolution.of(op)
    known = conv.dimension_numbers in _FORWARD or _is_input_gradient(op) or is_weight_gradient(op)
    return _if(conv.rank == 2 and not known, op)


@rule(
    convolution_layout,
    evidence="mac",
    example=Example(_sample("NHWC HWIO NCHW"), *_IMAGE_AND_KERNEL),
    near_miss=_ORDINARY,
)
def convolve_in_standard_layout(x: Any, w: Any, *, conv: Convolution) -> Any:
    """The input, kernel and result of a 2-D convolution are transposed to NHWC and HWIO, or to NCHW and OIHW."""
    given = conv.dimension_numbers
    standard = _CHANNELS_LAST if given[0] == _CHANNELS_LAST[0] else _FORWARD[0]

    def moved(z: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
        return z.transpose([old[new.index(axis)] for axis in range(4)])

    result = conv(moved(x, given[0], standard[0]), moved(w, given[1], standard[1]), dimension_numbers=standard)
    return moved(result, standard[2], given[2])
