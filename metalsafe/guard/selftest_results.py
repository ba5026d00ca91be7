"""What `metalsafe selftest` found on this machine: the cures that fail, and figures for the cost model."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from metalsafe.fallbacks.costs import Machine
from metalsafe.guard.store import Store


def load(store: Store | None) -> tuple[frozenset[str], Machine]:
    return (store and store.read("machine", "selftest", _parse)) or (frozenset(), Machine())


def save(store: Store, failed_rules: Iterable[str], figures: Mapping[str, float]) -> bool:
    return store.write("machine", "selftest", {"failed_rules": sorted(failed_rules), "figures": dict(figures)})


def _parse(record: dict[str, Any]) -> tuple[frozenset[str], Machine]:
    failed, figures = record["failed_rules"], dict(record["figures"])
    if not isinstance(failed, list) or not all(isinstance(x, float | int) and 0 < x < 1e18 for x in figures.values()):
        raise ValueError("the selftest's record is malformed")
    known = {field.name for field in dataclasses.fields(Machine)}
    return frozenset(map(str, failed)), Machine(**{name: figures[name] for name in figures.keys() & known})
