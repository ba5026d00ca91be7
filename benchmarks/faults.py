"""Injects random silent faults into the real programs, and counts those that the comparison with the CPU catches.

Each workload first runs on a healthy stand-in that rounds otherwise than the CPU, which counts false alarms and keeps
each GPU program with its real arguments. Then one MPS operation of one such program is made wrong, and that program
makes its first call again. It needs the emulator, and one of the requirements files of benchmarks/programs.
"""

import argparse
import contextlib
import json
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import print_table
from benchmarks.workloads import FOLDER
from metalsafe.emulator import device, unknown

WORKLOADS = "flax_cnn gnn_segment llm_sampling eager_numpy fft_spectral gaussian_process keras_fit kalman_filter"
_COLUMNS = ("programs", "false alarms", "faults", "changed", "caught", "harmless moved", "seconds", "checking")
_STRUCTURE = re.compile("constant|variable|reshape|broadcast|expand_dims|squeeze|identity")
_BEYOND_ROUNDING = 1e-3  # of an element's size and a typical one's


def _off(x: Any, factor: float) -> Any:
    return x * factor if jnp.issubdtype(x.dtype, jnp.floating) else ~x if x.dtype == bool else x ^ 1


def _at(x: Any, where: Callable[[Any], Any], value: Any) -> Any:
    return jnp.where(where(jnp.arange(x.size).reshape(x.shape)), value, x)


KINDS: dict[str, Callable[..., Any]] = {
    "all off by 1%": lambda x, *_: _off(x, 1.01),
    "all halved": lambda x, *_: _off(x, 0.5),
    "large ones off by 5%": lambda x, *_: jnp.where(
        abs(x.astype(float)) > abs(x.astype(float)).mean(), _off(x, 1.05), x
    ),
    "last element zero": lambda x, *_: _at(x, lambda i: i == x.size - 1, jnp.zeros_like(x)),
    "every 7th its neighbour's": lambda x, *_: _at(x, lambda i: i % 7 == 3, jnp.roll(x, 1)),
    "one NaN": lambda x, *_: _at(x, lambda i: i == x.size // 2, _off(x, np.nan)),
}


def _differ(actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    """By a fixed tolerance against the healthy GPU, and so by nothing that the guard uses."""

    def differs(got: Any, want: Any) -> bool:
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            return not np.array_equal(got, want)
        sizes = np.abs(want[np.isfinite(want)].astype(complex))
        slack = _BEYOND_ROUNDING * (sizes.mean() if sizes.size else 0)
        return not np.allclose(got.astype(complex), want.astype(complex), _BEYOND_ROUNDING, slack, equal_nan=True)

    return any(map(differs, actual, expected))


def _measure(workload: str, count: int, seed: int) -> dict[str, Any]:
    device.install()
    import metalsafe
    from metalsafe.backend.transfers import Datum
    from metalsafe.fallbacks.running.steps import GpuSegment
    from metalsafe.guard import history, reproducer
    from metalsafe.guard.lifecycle import Lifecycle

    programs: list[tuple[Lifecycle, list[Any], list[str]]] = []
    pair, figures = Lifecycle._pair, dict.fromkeys(_COLUMNS, 0.0)

    def keeping(life: Lifecycle, inputs: Sequence[Datum], *rest: Any) -> Any:
        start = time.process_time()
        if life.record.checked is None:
            text = next(x.mps for x in reversed(device.compilations) if x.mps)
            names = sorted({x for x in re.findall(r'"mps\.(\w+)"', text) if not _STRUCTURE.search(x)})
            programs.append((life, [np.array(life.mover.peek(x)) for x in inputs], names))
        avoid = pair(life, inputs, *rest)
        figures["checking"] += time.process_time() - start
        figures["false alarms"] += bool(avoid)
        return avoid

    def first_call(life: Lifecycle, arguments: list[Any], record: history.Record) -> tuple[list[Any], bool]:
        """The GPU's own results, and whether it was blamed for them."""
        segment = GpuSegment(life.code, record, life.stage, life.mover, lambda *_: mock.Mock())
        results = segment.program()(inputs := [Datum(x.dtype, x) for x in arguments])
        if record.checked is None:
            segment.run(inputs)
        return list(map(life.mover.peek, results)), segment.avoid is not None

    metalsafe.enable()
    jax.config.update(
        "jax_compilation_cache_dir", os.environ["METALSAFE_CACHE_DIR"]
    )  # each fault has the same CPU side
    warnings.simplefilter("ignore")
    with unknown.rounding_differently(), mock.patch.object(reproducer, "save", lambda *_: None):
        with mock.patch.object(Lifecycle, "_pair", keeping), contextlib.redirect_stdout(sys.stderr):
            start = time.process_time()
            runpy.run_path(str(FOLDER / f"{workload}.py"), run_name="__main__")
            figures["seconds"], figures["programs"] = time.process_time() - start, len(programs)
        chance, missed, healthy = random.Random(f"{workload} {seed}"), [], dict[Lifecycle, list[Any]]()
        # A wrong count or test in a loop that the data ends may be a hang, which is no silent fault.
        usable = [
            x
            for x in programs
            if x[2] and not any(y.blocks for op in x[0].code.block.ops for y in op.walk() if y is not op)
        ]
        for life, arguments, names in chance.choices(usable, [len(x[2]) for x in usable], k=count):
            has_loop = any(op.name in ("while", "scan") for op in life.code.repair.block.walk())
            name, kind = chance.choice(names), chance.choice(list(KINDS))

            def change(x: Any, *_: Any, kind: str = kind, has_loop: bool = has_loop) -> Any:
                return x if has_loop and not jnp.issubdtype(x.dtype, jnp.floating) else KINDS[kind](x)

            healthy[life] = healthy.get(life) or first_call(life, arguments, life.record)[0]
            with unknown.corrupted(**{name: change}):
                results, is_blamed = first_call(life, arguments, history.Record())
            is_changed = _differ(results, healthy[life])
            figures["faults"] += 1
            figures["changed"] += is_changed
            figures["caught" if is_changed else "harmless moved"] += is_blamed
            missed += [f"{life.code.name}: {name}, {kind}"] if is_changed and not is_blamed else []
    return figures | {"missed": missed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=WORKLOADS.split(), help="of benchmarks/programs")
    parser.add_argument("--faults", type=int, default=26, help="for each workload")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_measure(options.names[0], options.faults, options.seed)))
        return
    found = {}
    for name in options.names:
        with tempfile.TemporaryDirectory() as store:
            command = [sys.executable, "-m", __spec__.name, name, "--child", f"--faults={options.faults}"]
            variables = os.environ | {"METALSAFE_CACHE_DIR": store, "METALSAFE_PLACEMENT": "gpu"}
            run = subprocess.run([*command, f"--seed={options.seed}"], env=variables, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{name} failed:\n{run.stderr[-3000:]}")
        found[f"`{name}`"] = json.loads(run.stdout.splitlines()[-1])
        print(name, run.stdout.splitlines()[-1], file=sys.stderr, flush=True)  # since all of them take long
    missed = [f"{name} {fault}" for name, figures in found.items() for fault in figures["missed"]]
    found["All"] = {column: sum(figures[column] for figures in found.values()) for column in _COLUMNS}
    rows = [
        [name, *(int(x[column]) for column in _COLUMNS[:-2]), f"{x['seconds'] / (x['seconds'] - x['checking']):.2f}"]
        for name, x in found.items()
    ]
    head = ["Workload", "GPU programs", "False alarms", "Faults", "That change a result", "Of those, caught"]
    print_table([*head, "Others caught", "First run, with checks to without"], rows)
    sys.exit("Missed:\n" + "\n".join(missed) if missed else bool(found["All"]["false alarms"]))


if __name__ == "__main__":
    main()
