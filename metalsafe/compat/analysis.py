"""XLA's cost analysis of programs whose own plugin has none."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names
from metalsafe.compat.lowering import lower_for

_analyse = names.find("lib:xla_client _xla hlo_module_cost_analysis", "lib:_jax hlo_module_cost_analysis")


def cost_of(lowerings: Iterable[Any]) -> dict[str, float]:
    """What `Lowered.cost_analysis` gives, summed over the modules."""
    client = jax.local_devices(backend="cpu")[0].client
    total: dict[str, float] = collections.defaultdict(float)
    for lowering in lowerings:
        for name, figure in _analyse(client, lowering.hlo().as_hlo_module()).items():
            total[name] += max(figure, 0.0)  # XLA gives -1 for a call into LAPACK
    return dict(total)


def as_compiled(cost: dict[str, float]) -> Any:
    """In the form of `Compiled.cost_analysis`."""
    return [cost] if _executables_give_lists() else cost


@functools.cache
def _executables_give_lists() -> bool:
    jaxpr = jax.make_jaxpr(lambda x: x)(np.float32(0))
    return isinstance(lower_for(jaxpr, "probe", jax.local_devices(backend="cpu")[0]).compile().cost_analysis(), list)
