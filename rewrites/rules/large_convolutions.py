"""Convolutions over one or two axes that MPSGraph gets wrong at large sizes. They come here in a known layout."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.ir.nodes import Op
from metalsafe.rewrites.algorithms.axes import padded, split_axis
from metalsafe.rewrites.registry import Example, Macs, Match, rules_of
from metalsafe.rewrites.rules.conditions import plain_defect
from metalsafe.rewrites.rules.convolutions import WEIGHT_GRADIENT, Convolution, is_weight_gradient
from metalsafe.rewrites.samples import floats

rule = rules_of("Convolutions")

_MOST = 65_536  # channels, or positions along any axis of the result
_LONG_FILTER = 256
_TAPS = 16  # a filter just under the limit still failed in large batches, so the pieces are as short as a CNN's
_FRAME = 16_384
_COPIED = 2**25  # the most elements that the shifted copies of an input have at one time


def _forward(op: Op, found: Any) -> Match | None:
    """The plugin has one operation for these and their input gradients, and another for the weight gradient."""
    conv = Convolution.of(op)
    return Match(conv=conv) if found and conv.rank <= 2 and not is_weight_gradient(op) else None


def _spans(size: int, most: int) -> Iterator[tuple[int, int]]:
    count = -(-size // most)
    return ((size * i // count, size * (i + 1) // count) for i in range(count))


def _plain(x: Any, w: Any, conv: Convolution) -> tuple[Any, Any, Convolution]:
    """With channels first, and the input already dilated and padded."""
    x, w = conv.channels_first(x, w)
    x = padded(x, 0, [(0, 0), (0, 0), *conv.padding], [1, 1, *conv.lhs_dilation])
    return x, w, conv.on_axes([*range(conv.rank)]).but(padding=((0, 0),) * conv.rank, lhs_dilation=(1,) * conv.rank)


def _frames(x: Any, axis: int, starts: Any, length: int) -> Any:
    """The stretches of this length that begin at each start, along a new first axis."""
    positions = starts[:, None] + lax.iota(np.int32, length)
    return jnp.moveaxis(jnp.moveaxis(x, axis, 0).at[positions].get(mode="clip"), 1, axis + 1)


def _valid(x: Any, w: Any) -> Any:
    return lax.conv(x, w, (1,) * (x.ndim - 2), "VALID")


@plain_defect(
    "conv_general_dilated", symptom="miscomputes a filter of 256 or more along an axis", source="pytorch#188335"
)
def long_filter(op: Op) -> Match | None:
    spatial = op.params["dimension_numbers"].rhs_spec[2:]
    return _forward(op, any(op.inputs[1].shape[axis] >= _LONG_FILTER for axis in spatial))


def _depthwise(x: Any, w: Any) -> Any:
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", feature_group_count=x.shape[1])


@rule(
    long_filter,
    evidence="compiler",
    again=True,
    example=Example(_depthwise, lambda: abs(floats(4, 8, 260, 9)), abs(floats(16, 1, 256, 1))),
    near_miss=Example(_depthwise, lambda: floats(4, 8, 260, 9), floats(16, 1, 255, 1)),
)
def filter_as_channels(x: Any, w: Any, *, conv: Convolution, out: Any) -> Any:
    """A long filter is cut into pieces of 16, which become channels that meet shifted copies of the input.

    One with a short result, as the gradient of a 1-D convolution's weights has, becomes a weight gradient.
    """
    x, w, plain = _plain(x.astype(np.float32), w.astype(np.float32), conv)
    counts = [out.shape[axis] for axis in conv.dimension_numbers[2][2:]]
    reads = [(n - 1) * step + reach + 1 for n, step, reach in zip(counts, plain.window_strides, plain.reaches(w.shape))]
    x = lax.slice(x, [0] * x.ndim, [*x.shape[:2], *reads])
    if max(counts) < _LONG_FILTER and conv.feature_group_count == 1:
        x, w = (z.swapaxes(0, 1).reshape(z.shape[1], len(z), -1, z.shape[-1]) for z in (x, w))
        result = plain.on_axes([None, 0] if conv.rank == 1 else [0, 1])(x, w, dimension_numbers=WEIGHT_GRADIENT[0])
        result = result.swapaxes(0, 1).reshape(x.shape[1], w.shape[1], *counts)
    else:
        axis = max(range(conv.rank), key=lambda axis: w.shape[axis + 2])
        result = _by_short_pieces(x, w, plain, axis + 2)
    return conv.in_own_layout(result).astype(out.dtype)


def _by_short_pieces(x: Any, w: Any, conv: Convolution, axis: int) -> Any:
    dilation, taps = conv.rhs_dilation[axis - 2], w.shape[axis]
    length = x.shape[axis] - (taps - _TAPS) * dilation  # what one piece reads
    count = taps // _TAPS
    together = max(1, min(count, _COPIED // (x.size // x.shape[axis] * length)))
    trips, left = divmod(count, together)

    def term(first: Any, pieces: int) -> Any:
        """The sum of this many pieces, from that tap on. Nothing is padded, since a zero would spread a NaN."""
        starts = first + lax.iota(np.int32, pieces) * np.int32(_TAPS)
        operands = _frames(x, axis, starts * np.int32(dilation), length), _frames(w, axis, starts, _TAPS)
        return conv(*(jnp.moveaxis(z, 0, 2).reshape(z.shape[1], -1, *z.shape[3:]) for z in operands))

    step = np.int32(together * _TAPS)
    total = term(np.int32(0), together)
    total, _ = lax.scan(
        lambda y, first: (y + term(first, together), None), total, np.arange(1, trips, dtype="i4") * step
    )
    if left:
        total += term(trips * step, left)
    if taps % _TAPS:
        done = count * _TAPS
        total += conv(lax.slice_in_dim(x, done * dilation, None, axis=axis), lax.slice_in_dim(w, done, None, axis=axis))
    return total


@plain_defect(
    "conv_general_dilated", symptom="miscomputes a convolution with over 65,536 channels", source="pytorch#129207"
)
def many_channels(op: Op) -> Match | None:
    return _forward(op, op.output.shape[op.params["dimension_numbers"].out_spec[1]] > _MOST)


@rule(
    many_channels,
    evidence="mac",
    again=True,
    example=Example(_valid, floats(1, 2, 2, 2), lambda: floats(69_632, 2, 2, 1)),
    near_miss=Example(_valid, floats(1, 2, 2, 2), lambda: floats(65_536, 2, 2, 1)),
)
def split_channels(x: Any, w: Any, *, conv: Convolution) -> Any:
    """A convolution with over 65,536 output channels becomes several, whose results are concatenated."""
    (_, x_axis, *_), (w_axis, *_), (_, axis, *_) = conv.dimension_numbers
    groups = conv.feature_group_count
    if groups == 1:
        return lax.concatenate(
            [conv(x, lax.slice_in_dim(w, *s, axis=w_axis)) for s in _spans(w.shape[w_axis], _MOST)], axis
        )
    inputs, outputs = x.shape[x_axis] // groups, w.shape[w_axis] // groups

    def of_groups(start: int, stop: int) -> Any:
        parts = [
            lax.slice_in_dim(z, start * n, stop * n, axis=i) for z, n, i in ((x, inputs, x_axis), (w, outputs, w_axis))
        ]
        return conv(*parts, feature_group_count=stop - start)

    return lax.concatenate([of_groups(*span) for span in _spans(groups, max(_MOST // outputs, 1))], axis)


@plain_defect(
    "conv_general_dilated",
    symptom="cannot be trusted with a convolution whose result has an axis of over 65,536, before macOS 15.1",
    source="pytorch#142515",
    macs=Macs(until_macos=(15, 1)),
)
def long_convolution(op: Op) -> Match | None:
    return _forward(op, max(op.output.shape) > _MOST)


@rule(
    long_convolution,
    evidence="compiler",
    again=True,
    example=Example(_valid, lambda: floats(1, 1, 100_000), floats(1, 1, 9)),
    near_miss=Example(_valid, lambda: floats(1, 1, 65_544), floats(1, 1, 9)),
)
def convolve_in_frames(x: Any, w: Any, *, conv: Convolution, out: Any) -> Any:
    """A long signal is cut into overlapping frames, which are convolved as a batch. A large batch is split."""
    (batch, *_), _, (result_batch, _, *spatial) = conv.dimension_numbers
    counts = [out.shape[axis] for axis in spatial]
    if max(counts) <= _MOST:
        parts = [conv(lax.slice_in_dim(x, *span, axis=batch), w) for span in _spans(x.shape[batch], _MOST)]
        return lax.concatenate(parts, result_batch)
    x, w, plain = _plain(x, w, conv)
    axis = counts.index(max(counts))
    frames = -(-counts[axis] // _FRAME)
    each, stride = -(-counts[axis] // frames), conv.window_strides[axis]
    length, axis = (each - 1) * stride + plain.reaches(w.shape)[axis] + 1, axis + 2
    x = _frames(x, axis, lax.iota(np.int32, frames) * np.int32(each * stride), length)
    result = jnp.moveaxis(split_axis(plain(x.reshape(-1, *x.shape[2:]), w), 0, frames), 0, axis)
    result = result.reshape(*result.shape[:axis], -1, *result.shape[axis + 2 :])
    return conv.in_own_layout(lax.slice_in_dim(result, 0, counts[axis - 2], axis=axis))


@plain_defect(
    "conv_general_dilated",
    symptom="miscomputes the gradient of a convolution's weights over a batch of 65,536 or more",
    source="pytorch#96225",
)
def gradient_of_large_batch(op: Op) -> Match | None:
    conv = Convolution.of(op)
    found = op.inputs[0].shape[conv.dimension_numbers[0][1]] >= _MOST and is_weight_gradient(op)
    return Match(conv=conv) if found else None


def _weight_gradient(w: Any, x: Any) -> Any:
    return jax.grad(lambda w: jnp.square(_valid(x, w)).mean())(w)


@rule(
    gradient_of_large_batch,
    evidence="mac",
    example=Example(_weight_gradient, abs(floats(2, 1, 2, 2)), lambda: abs(floats(65_536, 1, 3, 3))),
    near_miss=Example(_weight_gradient, floats(2, 1, 2, 2), lambda: floats(65_535, 1, 3, 3)),
)
def sum_over_batches(x: Any, w: Any, *, conv: Convolution, out: Any) -> Any:
    """The gradient of the weights becomes a sum over parts of the batch, of at most 65,535 each."""
    (_, x_axis, *_), (_, w_axis, *_), _ = conv.dimension_numbers
    spans = _spans(x.shape[x_axis], _MOST - 1)
    parts = (conv(lax.slice_in_dim(x, *span, axis=x_axis), lax.slice_in_dim(w, *span, axis=w_axis)) for span in spans)
    return functools.reduce(lax.add, (part.astype(np.float32) for part in parts)).astype(out.dtype)
