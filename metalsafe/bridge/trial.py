"""Tries the bridge in a child process, once for each combination of versions, so that a crash costs only the child."""

import dataclasses
import hashlib
import os
import sys
from typing import Any

from metalsafe.errors import first_line
from metalsafe.settings import Settings
from metalsafe.system import store
from metalsafe.system.plugins import BRIDGE
from metalsafe.system.worker import Died, NotStarted, Raised, TimedOut, Worker

LEAST_SECONDS = 120  # for the computation; METALSAFE_PROBE_TIMEOUT can only raise it

_KIND = "bridge"


@dataclasses.dataclass(frozen=True)
class Verdict:
    failure: str | None  # None if the bridge works
    is_lasting: bool = True  # whether the same trial would end the same way
    output: str = ""  # the end of what a failed child printed


def verdict(settings: Settings) -> Verdict:
    """The stored verdict, or that of a new trial."""
    return _store(settings).read(_KIND, _name(), _parse) or run(settings)


def run(settings: Settings) -> Verdict:
    """The verdict of a new trial, which replaces the stored one if it says something of the bridge."""
    found = _try(max(LEAST_SECONDS, settings.probe_timeout))
    if found.is_lasting:
        _store(settings).write(_KIND, _name(), {"failure": found.failure})
    return found


def _try(seconds: float) -> Verdict:
    # The verdict serves later programs too, so this program's options for JAX must not sway it.
    options = dict.fromkeys(name for name in os.environ if name.startswith("JAX_"))
    environment = {**options, "JAX_PLATFORMS": f"{BRIDGE.plugin.platform},cpu"}
    with Worker("metalsafe.bridge.trial_child", environment=environment) as child:
        try:
            return Verdict(child.ask("find_failure", seconds=seconds))
        except NotStarted as error:
            return Verdict(f"its trial could not start: {error}", False, error.output)
        except Died as error:
            return Verdict(f"its trial ended with {error}", not error.was_killed, error.output)
        except TimedOut as error:
            return Verdict(f"its trial gave {error}", True, error.output)
        except Raised as error:
            return Verdict(f"its trial raised {first_line(error)}", True, error.output)


def _store(settings: Settings) -> store.Store:
    return store.open_store(BRIDGE.plugin.distribution, settings)


def _name() -> str:
    """The store's folder names the versions. One Python may be refused an executable page that another gets."""
    return hashlib.sha256(os.fsencode(os.path.realpath(sys.base_prefix))).hexdigest()[:16]


def _parse(record: dict[str, Any]) -> Verdict:
    if not isinstance(record["failure"], str | None):
        raise TypeError("the bridge's verdict is no text")
    return Verdict(record["failure"])
