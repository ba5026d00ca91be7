"""Probing after a real crash is announced once, is brief, and ends by itself."""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forks import Forked
from support.children import needs_emulator

from metalsafe.backend.lowering import cpu_function
from metalsafe.dispatch import pipeline
from metalsafe.guard import after_crash
from metalsafe.guard.shortening import TRIPS, shortened
from metalsafe.reports import probing
from metalsafe.system.store import Store

pytestmark = pytest.mark.engine


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "_figures", probing.to_dict())
    return Store(tmp_path / "root" / "folder")


def taken(store, operation):
    """How many of 200 new programs are tried, and how many warnings that gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return sum(after_crash.takes(store, ["add", operation]) for _ in range(200)), len(caught)


def test_it_has_a_limit_and_is_announced_once(store):
    assert taken(store, "sin") == (0, 0)
    after_crash.begin(store)
    assert taken(store, "sin") == (after_crash.PROGRAMS, 1)
    after_crash.renew(store, ["sin"])
    assert taken(store, "cos") == (after_crash.PROGRAMS, 0)
    assert taken(store, "sin") == (after_crash.ALIKE_PROGRAMS, 0)


def test_it_ends_with_time(store, monkeypatch):
    after_crash.begin(store)
    later = time.time() + after_crash.DAYS * 86400 + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert taken(store, "sin") == (0, 0)


def test_the_endless_probing_of_the_first_release_ends_too(store):
    store.write("machine", "crashed", {})
    assert taken(store, "sin") == (after_crash.PROGRAMS, 1)


def test_loops_are_cut_short_and_keep_their_types():
    def function(x, rows):
        def step(total, row):
            inner = jax.lax.while_loop(lambda y: y > 0, lambda y: y + 1, x)  # it would never end
            return total + inner, row > 1

        return jax.lax.scan(step, jnp.float32(0), rows), jax.lax.while_loop(lambda y: y < 2, lambda y: y + 1, x)

    arguments = [np.array(1, np.float32), np.arange(20, dtype=np.float32).reshape(10, 2)]
    block, _ = pipeline.read(jax.make_jaxpr(function)(*arguments), "cpu")
    total, flags, early = cpu_function(shortened(block), jax.devices("cpu")[0])(arguments)
    assert (total, early) == (TRIPS * (1 + TRIPS), 2)
    np.testing.assert_array_equal(flags, arguments[1] > 1)


@needs_emulator
@pytest.mark.slow
def test_a_long_program_is_not_run_twice_and_the_report_says_what_was_probed(tmp_path):
    code = """
        import json
        import jax, jax.numpy as jnp, numpy as np, metalsafe
        from metalsafe import settings
        from metalsafe.compat.lowering import compile_text
        from metalsafe.guard import after_crash, trials
        from metalsafe.system.store import open_store

        after_crash.begin(open_store("jax-metal", settings.current()))
        counts = []

        def survive(platform, lowering, arguments, seconds):
            run = compile_text(lowering.as_text(), jax.devices()[0])
            counts.extend(x.item() for x in (run(arguments)[:1] if arguments else ()))

        trials._survive = survive
        count = jax.jit(lambda n: jax.lax.while_loop(lambda i: i < n, lambda i: i + 1, 0))
        print(json.dumps([int(count(1000)), counts, metalsafe.stats()["probing"], str(metalsafe.summary())]))
    """
    done = Forked(tmp_path, code, METALSAFE_PLACEMENT="gpu").wait()
    here, in_the_child, figures, text = done.result
    assert (here, in_the_child) == (1000, [TRIPS])
    assert (figures["programs"], figures["after_crash"], figures["programs_left"]) == (
        1,
        True,
        after_crash.PROGRAMS - 1,
    )
    assert "probed 1 program" in text and "metalsafe forget" in text
