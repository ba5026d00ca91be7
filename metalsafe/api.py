"""The functions that users call."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from metalsafe import settings
from metalsafe.compat import marks
from metalsafe.compat.arrays import arguments_of
from metalsafe.compat.names import MISSING, default_device
from metalsafe.dispatch import hook
from metalsafe.system.plugins import APPLE_PLATFORMS

if TYPE_CHECKING:
    from metalsafe.reports.report import Report

_jax_jit, _lax_scan = jax.jit, jax.lax.scan  # some users assign ours to these names
_scans: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def jit(fun: Callable[..., Any] | None = None, *positional: Any, **options: Any) -> Any:
    """`jax.jit`, with all of its options, for a function that must run right on an Apple GPU.

    @metalsafe.jit
    def step(x): ...

    @metalsafe.jit(static_argnums=0)
    def repeat(n, x): ...
    """
    if fun is None:
        return lambda fun: jit(fun, *positional, **options)
    if not callable(fun):
        raise TypeError(f"Expected a callable value, got {fun!r}")
    settings.current()  # a bad value is best reported here
    hook.install()
    options.pop("inline", None)  # an inlined call would lose its mark
    jitted = _jax_jit(_marked(fun), *positional, **options)
    for name in ("__name__", "__qualname__"):
        setattr(jitted, name, getattr(fun, name, _name(fun)))
    jitted.__wrapped__ = fun
    return jitted


def _name(fun: Any) -> str:
    return _name(fun.func) if isinstance(fun, functools.partial) else getattr(fun, "__name__", type(fun).__name__)


def _marked(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The function under a marked name. JAX caches by function, so a plain one keeps its wrapper for next time."""
    known = fun.__dict__.get("_metalsafe_marked") if inspect.isfunction(fun) else None
    if known is not None and known.__wrapped__ is fun:
        return known

    @functools.wraps(fun, updated=())
    def marked(*arguments: Any, **named: Any) -> Any:
        with hook.covering_eager_operations():
            return fun(*arguments, **named)

    marked.__name__ = _name(fun) + marks.SAFE
    if inspect.isfunction(fun):
        fun.__dict__["_metalsafe_marked"] = marked
    return marked


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, for a loop that must run right on an Apple GPU.

    total, running = metalsafe.scan(lambda total, x: (total + x, total + x), 0.0, jnp.arange(5.0))
    """
    if not callable(f):
        raise TypeError("metalsafe.scan: f must be callable")
    options = {"length": length if length is None else int(length), "reverse": bool(reverse), "unroll": unroll}
    options |= {"_split_transpose": True} if _split_transpose else {}
    try:
        if (scanner := _scans.get(key := f)) is None or scanner.body() is not f:
            scanner = _scans[key] = _scanner(weakref.ref(f))
    except TypeError:  # it cannot be hashed, or weakly referred to
        scanner = _scanner(lambda: f)
    return scanner(init, xs, (tuple(options.items()), type(unroll)))


def _scanner(body: Callable[[], Any]) -> Any:
    def scan(init: Any, xs: Any, options: Any) -> Any:
        return _lax_scan(lambda carry, x: body()(carry, x), init, xs, **dict(options[0]))

    scanner = jit(scan, static_argnums=2)
    scanner.body = body
    return scanner


def on_cpu(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Runs one function on the CPU, with no warning, also inside a jitted one.

        values = metalsafe.on_cpu(jnp.linalg.eigvalsh)(matrix)

    It is traced, as by `jit`. Arrays and floats are its arguments; all others, such as ints and strings, are static.
    """
    if not callable(fun):
        raise TypeError(f"Expected a callable value, got {fun!r}")

    def pinned(layout: Any, arrays: list[Any]) -> Any:
        tree, statics = layout
        remaining = iter(arrays)
        arguments, named = tree.unflatten(next(remaining) if item is None else item[0] for item in statics)
        return fun(*arguments, **named)

    pinned.__name__ = _name(fun) + marks.ON_CPU
    hook.install()
    jitted = _jax_jit(pinned, static_argnums=0)

    @functools.wraps(fun, updated=())
    def call(*arguments: Any, **named: Any) -> Any:
        leaves, tree = jax.tree.flatten((arguments, named))
        traced = [isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex) for leaf in leaves]
        statics = tuple(None if is_traced else (leaf, type(leaf)) for leaf, is_traced in zip(leaves, traced))
        return jitted((tree, statics), [leaf for leaf, is_traced in zip(leaves, traced) if is_traced])

    return call


def explain(fun: Callable[..., Any], **options: Any) -> Callable[..., "Report"]:
    """Says which rules would fire and where each part would run, without running `fun`. It needs no GPU.

        print(metalsafe.explain(step)(params, batch))

    `options` are those of `jit`, such as `static_argnums`. A function that is already jitted keeps its own.
    """
    if not callable(fun):
        raise TypeError(f"Expected a callable value, got {fun!r}")

    def explained(*arguments: Any, **named: Any) -> "Report":
        from metalsafe.dispatch import routing

        if MISSING:
            raise RuntimeError(f"metalsafe cannot read programs, since this JAX has moved {MISSING[0]}")
        jitted = (
            fun if hasattr(fun, "trace") and hasattr(fun, "eval_shape") and not options else _jax_jit(fun, **options)
        )
        device = default_device()
        gpu = device if device.platform in APPLE_PLATFORMS else None
        traced = jitted.trace(*arguments, **named)
        return routing.report_for(traced.jaxpr, marks.unmarked(_name(fun)), gpu, arguments_of(traced))

    return explained


def configure(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Changes settings, by the names of their environment variables in lower case, for the whole process.

        metalsafe.configure(fallback="error", disable=["nan"])

    In a `with` statement, the change lasts until its end. Functions already called are compiled again.
    """
    before, values = settings.current(), settings.parsed(changes)
    if values.get("disable"):
        import metalsafe.rewrites.rules.library  # noqa: F401 (it registers the rules)
        from metalsafe.rewrites.registry import switched_off

        switched_off(values["disable"])
    block = _Block(settings.push(values))
    _after_change(before)
    return block


class _Block:
    def __init__(self, change: settings.Change) -> None:
        self._change = change

    def __enter__(self) -> None:
        self._change.is_block = True

    def __exit__(self, *_: object) -> None:
        before = settings.current()
        settings.end(self._change)
        _after_change(before)


def _after_change(before: settings.Settings) -> None:
    from metalsafe.reports import notices

    hook.arrange_report()
    if before != settings.current():
        hook.forget_programs()
        notices.forget()
