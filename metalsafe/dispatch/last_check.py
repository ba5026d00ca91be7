"""Looks at each module as it is handed to an Apple GPU's compiler, so that none goes round metalsafe in silence."""

from typing import Any

import jax

from metalsafe.compat import marks, provenance
from metalsafe.compat.provenance import Origin
from metalsafe.ir.source_lines import current_place
from metalsafe.reasons import Reason, Why
from metalsafe.reports.wording import reason_text


def check(platform: str, module: Any, origin: Origin, *, everywhere: bool) -> None:
    """A module has no jaxpr to repair, and its caller wants an executable of this very device: no CPU can stand in."""
    symbols = provenance.symbols_of(module)
    if not (everywhere or any(map(marks.is_marked, symbols))):
        return
    subject = f"{marks.unmarked(symbols[0]) if symbols else 'a program'} at {current_place()}"
    if origin is Origin.LEFT:
        raise RuntimeError(
            f"metalsafe refuses {subject}: it would run on {platform} with no repairs. If it was lowered or compiled "
            "while metalsafe was off, or for several platforms, lower it again now and for this one. In place of a "
            "serialized executable, use jax.export or JAX's compilation cache. If it names the GPU inside, take that "
            "out or set JAX_PLATFORMS=cpu. To run it as it is, call metalsafe.disable() first."
        )
    raise RuntimeError(
        f"metalsafe refuses {subject}: {reason_text(Reason.of(Why.BYPASSED, plugin=platform))}. If you lowered it "
        "before metalsafe was on, lower it again. If you compile a module by hand, use the CPU's client, or call "
        f"metalsafe.disable() first. Otherwise JAX {jax.__version__} has a road that metalsafe does not know: please "
        "report it, and meanwhile use an earlier JAX, or JAX_PLATFORMS=cpu."
    )
