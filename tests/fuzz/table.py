"""The table of recipes. Each one takes the generator and emits a step or a few."""

from collections.abc import Callable
from typing import Any

Recipe = Callable[[Any], Any]
RECIPES: dict[Recipe, tuple[float, bool]] = {}


def recipe(weight: float, *, nests: bool = False) -> Callable[[Recipe], Recipe]:
    """`weight` says how often it is drawn, and `nests` whether it holds functions of other recipes."""

    def register(function: Recipe) -> Recipe:
        RECIPES[function] = weight, nests
        return function

    return register
