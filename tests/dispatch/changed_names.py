"""Starts metalsafe once for each private name that is missing or has other parameters, and prints what goes amiss.

It forks before JAX has any threads, since a new Python for each would take minutes.
"""

import functools
import importlib
import inspect
import json
import os
import sys
import warnings

import jax

from metalsafe.emulator import device

device.install(depth="nothing")


def located(spellings):
    for spelling in spellings:
        module, _, path = spelling.partition(":")
        *owners, name = path.split() or [None]
        try:
            owner = functools.reduce(getattr, owners, importlib.import_module(f"jax._src.{module}"))
        except (ImportError, AttributeError):
            continue
        if name and hasattr(owner, name):
            yield owner, name


def change(owner, name, is_missing):
    """Only for metalsafe, since JAX itself needs the name."""

    def seen(original):
        if not sys._getframe(2).f_globals["__name__"].startswith("metalsafe.compat"):
            return original
        if is_missing:
            raise AttributeError(name)
        return lambda *, new_parameter: None

    if inspect.ismodule(owner):
        owner.__class__ = type("Changed", (type(owner),), {name: property(lambda _: seen(vars(owner)[name]))})
    else:
        original = inspect.getattr_static(owner, name)
        bound = getattr(original, "__get__", lambda *_: original)
        lookup = type("Changed", (), {"__get__": lambda _, *where: seen(bound(*where))})()
        if not inspect.isclass(owner):
            delattr(owner, name)
        setattr(owner if inspect.isclass(owner) else type(owner), name, lookup)


def outcome(places, is_missing, computes):
    import metalsafe

    for owner, name in places:
        change(owner, name, is_missing)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        metalsafe.enable()
        function = metalsafe.jit(jax.lax.population_count)
        platform = jax.default_backend()
        assert not computes or function(7) == 3
    said = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert (platform, len(said)) == ("cpu", 1) and any(name in said[0] for _, name in places), (platform, said)


for number, (spellings, takes) in enumerate(json.loads(sys.argv[1])):
    places = list(located(spellings))
    for is_missing in [True, False][: bool(places) * (1 + (takes is not None))]:
        if not os.fork():
            try:
                outcome(places, is_missing, computes=number % 10 == 0)  # which is slow, and the same for all
                print("ok", flush=True)
            except BaseException as error:
                print(spellings[0], "missing" if is_missing else "changed", repr(error), flush=True)
            os._exit(0)
        os.wait()
