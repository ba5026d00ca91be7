"""Chooses the factors in which a length is transformed, by their cost.

The unit of cost is a pass: the time to read and write the whole array once.
"""

import functools
import itertools
import math
from typing import NamedTuple

_LARGEST = 257  # a larger matrix is too large a constant, and costs more than a convolution does
_BALANCED = 53  # the radix whose product takes as long as a pass, at 27 flops for each byte
_SHORT = 64  # up to this length one product does it all, in the shortest program
_ELEMENTWISE = 0.02  # for each unit of a radix that is written out
_STAGE = 0.15  # for the twiddles, and the longer program
_MIRROR = 0.5 + 2 * _STAGE


class Stage(NamedTuple):
    radix: int
    is_product: bool  # or else it is written out as elementwise operations, which fuse with the twiddles beside them


Stages = tuple[Stage, ...]
_Choice = tuple[float, Stages]


def has_stages(length: int) -> bool:
    """Whether no prime factor is too large."""
    while radices := _radices(length):
        length //= radices[-1]
    return length == 1


def repeats_matrix(elements: int, row: int) -> bool:
    """Whether a matrix is small enough to be repeated for each row of a batch, which saves a transpose."""
    return elements <= row


def stages_for(before: int, length: int, after: int) -> Stages:
    """For a complex transform along the middle axis."""
    if length <= _SHORT and (after == 1 or _cost(Stage(length, True), _row(before, length * after)) < 1.5):
        return (Stage(length, length > 1),)
    return _cheapest(length, _row(before, length * after), _allowance(length), free=after == 1)[1] or (Stage(1, False),)


def real_stages_for(rows: int, length: int, *, inverse: bool) -> tuple[Stages, bool]:
    """The stages, and whether they hold half of the spectrum. A pass is over that half."""
    if length <= 2 * _SHORT:
        return (Stage(length, length > 1),), False
    choices = []
    for stage in _stages(length, _allowance(length)):
        rest, half, allowance = length // stage.radix, stage.radix // 2 + 1, _left(_allowance(length), stage)
        row = _row(rows, rest * half)
        cost, others = _cheapest(rest, row, allowance, free=inverse)
        own = _cost(stage._replace(radix=half), row if inverse and others else None)
        stages = (*others, stage) if inverse else (stage, *others)
        choices.append((own + 2 * half / stage.radix * (cost + _MIRROR * bool(others)), stages, bool(others)))
        if stage.is_product and not (inverse and stage.radix % 2):  # it writes the whole spectrum
            cost, others = _cheapest(rest, _row(rows, length), allowance, free=False)
            own = max(_cost(stage, None), 1.5 + _STAGE)
            choices.append((own + 2 * cost - _STAGE * len(others), (stage, *others), False))
    return min(choices)[1:]


def cost_of(before: int, length: int, after: int) -> float:
    """Of a complex transform along the middle axis."""
    return _cheapest(length, _row(before, length * after), _allowance(length), free=after == 1)[0]


def _allowance(length: int) -> int:
    """The most that the radices which are written out add up to. It bounds the time to compile."""
    return 8 if length <= 2**12 else 12 if length <= 2**17 else 16


def _row(rows: int, size: int) -> int | None:
    """The floats in each row of a batch. A single row needs no care."""
    return 2 * size if rows > 1 else None


def _radices(length: int) -> list[int]:
    return [radix for radix in range(2, min(length, _LARGEST) + 1) if length % radix == 0]


def _stages(length: int, allowance: int) -> list[Stage]:
    return [
        Stage(r, product) for r in _radices(length) for product in (True, False) if product or r <= min(allowance, 8)
    ]


def _left(allowance: int, stage: Stage) -> int:
    return allowance if stage.is_product else allowance - stage.radix


def _cost(stage: Stage, row: int | None) -> float:
    if not stage.is_product:
        return _STAGE + _ELEMENTWISE * stage.radix
    elements = (2 * stage.radix) ** 2
    repeated = row is None or repeats_matrix(elements, row)
    traffic = 1 + (elements / (2 * row) if row and repeated else 0)
    return _STAGE + max(traffic, stage.radix / _BALANCED) + (not repeated)


@functools.lru_cache(maxsize=4096)
def _cheapest(length: int, row: int | None, allowance: int, *, free: bool) -> _Choice:
    """With `free` the first stage needs no care for the batch, since its digit goes last."""
    choices: list[_Choice] = []
    for stage in _stages(length, allowance):
        cost, rest = _cheapest(length // stage.radix, row, _left(allowance, stage), free=False)
        choices.append((round(cost + _cost(stage, None if free else row), 6), (stage, *rest)))
    return min(choices, key=_preference, default=(0 if length == 1 else math.inf, ()))


def _preference(choice: _Choice) -> tuple[float, int, bool]:
    """At equal cost the two kinds take turns, so that each elementwise stage replaces a pass of twiddles."""
    cost, stages = choice
    alike = sum(a.is_product == b.is_product for a, b in itertools.pairwise(stages))
    return cost, alike, not stages[0].is_product
