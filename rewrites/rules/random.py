"""Random bits, equal to the CPU's.

Both generators are from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metalsafe.compat.primitives import primitive_named
from metalsafe.ir.nodes import Op
from metalsafe.rewrites.algorithms.formulas import high_product
from metalsafe.rewrites.registry import Example, defect, rules_of
from metalsafe.rewrites.rules.bits import QUICK_SHIFT
from metalsafe.rewrites.samples import array

rule = rules_of("Random")

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_PHILOX_MULTIPLIERS = (np.uint32(0xD2511F53), np.uint32(0xCD9E8D57))
_PHILOX_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))
_KEY = array([1, 2], np.uint32)


@defect(
    "threefry2x32",
    symptom="takes time for every random value to compile its generator",
    source="jax#31286",
    modelled=False,
)
def slow_threefry(op: Op) -> bool:
    return op.output.size > QUICK_SHIFT


@rule(
    slow_threefry,
    evidence="compiler",
    example=Example(lambda key: jax.random.bits(key, (4 * QUICK_SHIFT,)), _KEY),
    near_miss=Example(lambda key: jax.random.bits(key, (8,)), _KEY),
)
def threefry_in_the_open(key_0: Any, key_1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """A large `threefry2x32` becomes its 20 rounds, so that the rule for constant shifts sees their 40 shifts."""
    keys = (key_0, key_1, key_0 ^ key_1 ^ _THREEFRY_PARITY)
    x, y = x + key_0, y + key_1
    for group in range(1, 6):
        for amount in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x += y
            y = ((y << amount) | (y >> (32 - amount))) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def _partitionable_bits(key: Any) -> Any:
    with jax.threefry_partitionable(True):
        return jax.random.bits(key, (3, 5))


@defect(
    "iota_2x32_shape",
    symptom="takes time for every random value to compile its 64-bit counter",
    source="compiler",
    modelled=False,
)
def slow_counters(op: Op) -> bool:
    return True


@rule(
    slow_counters,
    evidence="compiler",
    example=Example(_partitionable_bits, _KEY),
    near_miss=Example(lambda key: jax.random.fold_in(key, 3), _KEY),
)
def counters_in_32_bits(*, shape: tuple[int, ...]) -> Any:
    """The halves of a 64-bit count of the elements become zeros and a 32-bit `iota`."""
    size = math.prod(shape)
    if size >= 2**32:
        return NotImplemented
    return jnp.zeros(shape, np.uint32), lax.iota(np.uint32, size).reshape(shape)


@defect("rng_bit_generator", symptom="aborts on the `rbg` random generator", source="M3")
def no_bit_generator(op: Op) -> bool:
    return True


@rule(
    no_bit_generator,
    evidence="compiler",
    example=Example(lambda key: lax.rng_bit_generator(key, (3, 2)), array([1, 2, 3, 4], np.uint32)),
    near_miss=Example(lambda key: jax.random.bits(key, (8,)), _KEY),
)
def bit_generator_in_arithmetic(state: Any, *, shape: tuple[int, ...], dtype: Any, algorithm: Any) -> Any:
    """`rng_bit_generator` becomes Philox or Threefry in 32-bit arithmetic, laid out as XLA does on the CPU."""
    wide, size = np.dtype(dtype).itemsize == 8, math.prod(shape)
    if size >= 2**31 or np.dtype(dtype).kind != "u":
        return NotImplemented
    words = list(lax.bitcast_convert_type(state, np.uint32).reshape(4))
    key, counter = words[:2], words[2:]
    if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY:
        bits, used = _threefry_words(key, counter, (size, 2) if wide else shape or (1,), pairs=wide)
    else:
        bits, used = _philox_words(key, counter, size * (1 + wide))
    if wide:
        bits = lax.bitcast_convert_type(bits.reshape(size, 2), np.uint64)
    after = jnp.stack(key + _advanced(counter, np.uint32(used)))
    after = after if state.dtype == np.uint32 else lax.bitcast_convert_type(after.reshape(2, 2), np.uint64)
    return after, bits.reshape(shape).astype(dtype)


def _advanced(counter: Sequence[Any], steps: Any) -> list[Any]:
    """The sum of a counter of several words, the lowest first, and a number of one word."""
    words = []
    for word in counter:
        words.append(word + steps)
        steps = (words[-1] < word).astype(np.uint32)
    return words


def _philox_words(key: list[Any], counter: list[Any], count: int) -> tuple[Any, int]:
    """That many words, and the number of counter values that they used. The key is the counter's upper half too."""
    blocks = -(-count // 4)
    a, b, c, d = _advanced(counter + key, lax.iota(np.uint32, blocks))
    first, second = _PHILOX_MULTIPLIERS
    for _ in range(10):
        a, b, c, d = high_product(c, second) ^ b ^ key[0], c * second, high_product(a, first) ^ d ^ key[1], a * first
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS)]
    return jnp.stack([a, b, c, d], 1).ravel()[:count], blocks


def _threefry_words(key: list[Any], counter: list[Any], shape: tuple[int, ...], *, pairs: bool) -> tuple[Any, int]:
    """Each counter value gives two neighbours: along the last axis, or else the first even or the longest one."""
    even = (axis for axis, size in enumerate(shape) if size % 2 == 0)
    axis = len(shape) - 1 if pairs else next(even, shape.index(max(shape)))
    half = (*shape[:axis], -(-shape[axis] // 2), *shape[axis + 1 :])
    blocks = math.prod(half)
    both = primitive_named("threefry2x32").bind(*key, *_advanced(counter, lax.iota(np.uint32, blocks)))
    words = jnp.stack([part.reshape(half) for part in both], axis + 1)
    words = words.reshape(*shape[:axis], 2 * half[axis], *shape[axis + 1 :])
    return lax.slice_in_dim(words, 0, shape[axis], axis=axis), blocks
