"""Finds the array function that JAX lowers a Pallas kernel through under `interpret=True`."""

import functools
from collections.abc import Callable
from typing import Any

from metalsafe.compat import names

_INTERPRETERS = ("pallas.hlo_interpreter:pallas_call_hlo_interpret", "pallas.pallas_call:_pallas_call_impl_interpret")


def interpreter_of(eqn: Any) -> Callable[..., Any] | None:
    """None for any other equation, and for the simulators of a TPU or a GPU, which are made of callbacks."""
    if eqn.primitive.name != "pallas_call" or eqn.params["interpret"] is not True:
        return None
    interpreter = names.find(*_INTERPRETERS, optional=True)  # only now, since importing Pallas is slow
    if interpreter is None:
        return None
    taken = names.parameter_names(interpreter)
    return functools.partial(interpreter, **{name: value for name, value in eqn.params.items() if name in taken})
