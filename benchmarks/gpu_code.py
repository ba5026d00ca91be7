"""Counts the work in the code that jax-metal is given, against the same program with a tuned library's kernels.

Nothing is run, and the ratios are no timings: they come from `gpu_count/model.py`. It needs the newest JAX.
"""

import argparse
import inspect
import statistics
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax

from benchmarks.common import print_table
from benchmarks.gpu_count import applications, kernels, model
from metalsafe.compat.jaxprs import of_arrays, opened
from metalsafe.compat.names import eval_jaxpr
from metalsafe.ir.passes import Pass
from metalsafe.ir.reader import Reader
from metalsafe.ir.writer import write
from metalsafe.rewrites.profile import Profile
from metalsafe.rewrites.repair import repair
from metalsafe.rewrites.rules import library  # noqa: F401
from metalsafe.rewrites.support import support_for

HEAD = ["Time", "Arithmetic", "Memory traffic", "Launches", "Largest array", "Most of the added time"]


def cost_of(function: Callable[..., Any], shapes: Sequence[Any]) -> model.Cost:
    """JAX keeps FFTs, factorizations and running sums whole when it lowers for a TPU, which need not be present."""
    cost = model.Cost()
    model.add_module(cost, jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",)).compiler_ir())
    return cost


def cost_when_repaired(function: Callable[..., Any], shapes: Sequence[Any]) -> model.Cost:
    original = Pass().run(Reader().read(of_arrays(jax.make_jaxpr(function)(*shapes))))
    repaired = repair(original, Profile(support_for("METAL"), macos=15))
    if repaired.blocked:
        raise RuntimeError(f"not all on the GPU: {repaired.blocked}")
    jaxpr, constants = opened(write(repaired.block))
    parts = [jax.ShapeDtypeStruct(*value.type) for value in repaired.block.inputs]
    return cost_of(lambda *x: eval_jaxpr(jaxpr, constants, *x), parts)


def rows(programs: dict[str, Callable[[], applications.Program]]) -> Iterator[list[str]]:
    times = []
    for name, make in programs.items():
        written, emitted = cost_of(*make()), cost_when_repaired(*make())
        times.append(sum(emitted.seconds.values()) / sum(written.seconds.values()))
        others = [getattr(emitted, x) / max(1, getattr(written, x)) for x in ("flops", "bytes", "kernels", "largest")]
        added = {op: seconds - written.seconds[op] for op, seconds in emitted.seconds.items()}
        cause = f"`{max(added, key=added.__getitem__)}`" if times[-1] > 1.1 else ""
        yield [f"`{name}`", *(f"{ratio:.3g}" for ratio in [times[-1], *others]), cause]
    mean = statistics.geometric_mean(max(1, time) for time in times)
    yield ["Geometric mean, with no time counted below 1", f"{mean:.3g}", *[""] * (len(HEAD) - 1)]


def programs_of(module: ModuleType) -> dict[str, Callable[[], applications.Program]]:
    functions = {name: item for name, item in vars(module).items() if inspect.isfunction(item)}
    return {name: f for name, f in functions.items() if inspect.signature(f).return_annotation == applications.Program}


def main() -> None:
    tables = {"Program": programs_of(applications), "Operation": programs_of(kernels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs to count; by default all")
    names = parser.parse_args().names
    known = [name for programs in tables.values() for name in programs]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no program is named {', '.join(unknown)}. The programs are {', '.join(known)}")
    for title, programs in tables.items():
        if chosen := {name: make for name, make in programs.items() if not names or name in names}:
            print_table([title, *HEAD], rows(chosen))


if __name__ == "__main__":
    main()
