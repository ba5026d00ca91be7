"""Writes a stand-alone script for a bug report: the failing operations in plain JAX, on invented inputs.

It holds shapes and types, and none of the user's values, names or paths. It is kept only if it shows the fault.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.target import Target
from metalsafe.guard import child
from metalsafe.guard.child import Failure, Symptom, Unavailable
from metalsafe.guard.source import function_source
from metalsafe.ir.nodes import Block, Op, Value, captures, closed, constant
from metalsafe.ir.passes import Pass
from metalsafe.system import installation

TOLERANCE = {
    "bfloat16": 5e-2,
    "float16": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-10,
    "complex128": 1e-10,
}
_KINDS = ("signed", "special", "large", "tiny")  # the script's `invented` has them; the mildest come first
_SEEDS = 12  # an input of one element needs that many draws to meet most special values
_INPUTS_VARIED_ALONE = 4
_MOST_CONSTANT_ELEMENTS = 256  # that are written out
Inputs = tuple[list[str], int]  # the kind of each, and the seed

_SCRIPT = '''\
"""Runs a few operations on the CPU and on the default device, and compares the results. Run it without metalsafe."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

# Format 2. All the values here are invented.
SYMPTOM = {symptom!r}
SEEN_WITH = {versions!r}
TYPES = {types!r}
TOLERANCE = {tolerance!r}


{function}


def primitive(name):
    known = [*vars(primitives).values(), *getattr(jax.interpreters.mlir, "_lowerings", ())]
    return next(item for item in known if getattr(item, "name", None) == name)


def invented(random, kind, shape, dtype):
    if dtype.kind == "b":
        return random.integers(0, 2, shape)
    if dtype.kind == "c":
        parts = [invented(random, kind, shape, jnp.finfo(dtype).dtype) for _ in range(2)]
        return np.stack(parts, -1).view(complex)[..., 0]
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        wide = np.int64 if low else np.uint64
        if kind == "special":
            edges = [low, low + 1, -1, 0, 1, 31, 32, 33, 64, 2**24 + 1, high // 2 + 1, high]
            return random.choice(np.array([x for x in edges if low <= x <= high], wide), shape)
        least, most = {{"signed": (-9, 9), "large": (low, high)}}.get(kind, (0, 1))
        return random.integers(max(least, low), min(most, high), shape, wide, endpoint=True)
    if kind == "special":
        return random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5], shape)
    if kind == "tame":
        return random.uniform(0.1, 2, shape)
    info = jnp.finfo(dtype)
    exponents = {{"signed": (-2, 4), "large": (4, info.maxexp - 1), "tiny": (info.minexp - info.nmant, -4)}}[kind]
    return random.choice([-1.0, 1.0], shape) * 2 ** random.uniform(*exponents, shape)


def compare(device, kinds, seed):
    random = np.random.default_rng(seed)
    arguments = [
        np.asarray(invented(random, kind, shape, jnp.dtype(dtype))).astype(jnp.dtype(dtype))
        for kind, (shape, dtype) in zip(kinds, TYPES)
    ]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = [np.asarray(x) for x in jax.jit(program)(*arguments)]
    with jax.default_device(device):
        actual = [np.asarray(x) for x in jax.jit(program)(*arguments)]
    for got, want in zip(actual, expected):
        if jnp.issubdtype(want.dtype, jnp.inexact):
            tolerance, wide = TOLERANCE.get(want.dtype.name, 1e-3), complex if want.dtype.kind == "c" else float
            got, want = got.astype(wide), want.astype(wide)
            finite = np.abs(want[np.isfinite(want)])
            np.testing.assert_allclose(got, want, tolerance, tolerance * np.median(finite) if finite.size else 0)
        else:
            np.testing.assert_array_equal(got, want)
'''
_MAIN = """

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", {x64})
    print("Running on", jax.devices()[0], "- seen before:", SYMPTOM, flush=True)
    compare(jax.devices()[0], {kinds!r}, {seed})
    print("The fault did not show.")
"""


class Script:
    """With `keeps_constants`, the user's constants become invented constants, and otherwise inputs."""

    def __init__(self, ops: Sequence[Op], symptom: Symptom, target: Target, *, keeps_constants: bool = False) -> None:
        self.program = GpuCode(_anonymous(ops, keeps_constants), target, "reproducer").program
        self.x64 = any(x.dtype.name.endswith(("int64", "float64", "complex128")) for x in self.program.values())
        plugin = target.profile.plugin.distribution
        versions = [f"{name} {installation.installed(name) or '(emulated)'}" for name in (plugin, "jax", "jaxlib")]
        self.definitions = _SCRIPT.format(
            symptom=f"{plugin} {symptom.value}",  # and not the error's own text, which may name a file
            versions=", ".join([*versions, f"macOS {installation.macos_text()}"]),
            types=[(value.shape, value.dtype.name) for value in self.program.inputs],
            tolerance=TOLERANCE,
            function=function_source("program", self.program),
        )

    def text(self, kinds: list[str], seed: int) -> str:
        return self.definitions + _MAIN.format(x64=self.x64, kinds=kinds, seed=seed)


def save(ops: Sequence[Op], failure: Failure, target: Target) -> str | None:
    assert target.store is not None
    if (text := _showing(ops, failure.symptom, target)) is None:
        return None
    name = f"{ops[-1].name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
    return target.store.write_text("reproducers", name, text)


def _showing(ops: Sequence[Op], symptom: Symptom, target: Target) -> str | None:
    scripts = [Script(ops, symptom, target, keeps_constants=keeps) for keeps in (False, True)]
    for script in {script.definitions: script for script in scripts}.values():
        try:
            for inputs in _candidates(script.program, _SEEDS if symptom is Symptom.WRONG else 1):
                if (shown := _symptom_of(script, inputs, target)) is symptom:
                    return script.text(*inputs)
                if shown not in (None, Symptom.WRONG):  # another fault is in the way, and each try would be slow
                    break
        except (Unavailable, Failure):  # the script does not even run on the CPU
            continue
    return None


def _symptom_of(script: Script, inputs: Inputs, target: Target) -> Symptom | None:
    def agrees(platform: str) -> bool:
        seconds = target.settings.probe_timeout
        return child.ask("script_agrees", platform, script.definitions, script.x64, *inputs, seconds=seconds)

    agrees("cpu")
    try:
        return None if agrees(target.gpu.platform) else Symptom.WRONG
    except Failure as failure:
        return failure.symptom


def _candidates(program: Block, seeds: int) -> Iterator[Inputs]:
    """Tame inputs; then each kind for all the inputs that may take it, and for each of them alone."""
    yield ["tame"] * len(program.inputs), 0
    steering = _steering(program)
    free = [value for value in program.inputs if value not in steering]
    groups = [free, *([value] for value in free[:_INPUTS_VARIED_ALONE] if len(free) > 1)]
    is_small = any(value.size < 100 for value in free)
    for kind in _KINDS if free else ():
        for group in groups:
            for seed in range(seeds if is_small else 1):
                yield [kind if value in group else "tame" for value in program.inputs], seed


def _steering(program: Block) -> set[Value]:
    """Wild values in these would make a loop endless, or break a promise that an index is in bounds."""
    found: set[Value] = set()
    for op in reversed(list(program.walk())):
        if op.params.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            found.add(op.inputs[1])
        if op.name == "while":
            found.update(value for value in op.reads() if value.dtype.kind in "iu")
        if not found.isdisjoint(op.outputs):
            found.update(op.reads())
    return found


def _anonymous(ops: Sequence[Op], keeps_constants: bool) -> Block:
    used = {value for op in ops for value in op.reads()}
    block = closed(ops, [value for op in ops for value in op.outputs if value not in used])
    private = [value for value in captures([block]) if not _is_impersonal(value)]
    kept = [x for x in private if keeps_constants and x.size <= _MOST_CONSTANT_ELEMENTS]
    taken = [*block.inputs, *(x for x in private if x not in kept)]
    invented = [constant((3 + np.arange(x.size) % 5).reshape(x.shape).astype(x.dtype)) for x in kept]
    opened, build = Block([*taken, *kept], block.ops, block.outputs), Pass()
    return build.block([Value(*value.type) for value in taken], lambda *x: build.inline(opened, [*x, *invented]))


def _is_impersonal(value: Value) -> bool:
    return value.scalar is not None and (value.scalar in (0, 1, -1, 2) or not np.isfinite(complex(value.scalar)))
