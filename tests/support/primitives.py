"""A primitive that only the CPU can run, whatever rules metalsafe comes to have."""

import jax.extend
from jax.interpreters import mlir

_primitive = jax.extend.core.Primitive("only_on_cpu")
_primitive.def_abstract_eval(lambda x: x)
mlir.register_lowering(_primitive, mlir.lower_fun(lambda x: x + x, multiple_results=False), platform="cpu")
only_on_cpu = _primitive.bind
