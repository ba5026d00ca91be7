"""Every change that metalsafe makes to another library, in one table. Each waits for that library's import."""

from collections.abc import Callable

import _metalsafe_boot
from metalsafe.compat import pmaps
from metalsafe.compat.patches import Patch, replace

ADAPTERS = {
    "numpyro_chains": Patch(
        "infer.mcmc:local_device_count",
        pmaps.chains_in_numpyro,
        "Lets NumPyro count the CPU's devices. It would see one GPU, and draw its chains one after another.",
        optional=True,
        package="numpyro",
    ),
}


def apply_all(is_on: Callable[[], bool]) -> None:
    for adapter in ADAPTERS.values():
        _metalsafe_boot.after_importing(adapter.package, lambda adapter=adapter: replace(adapter, (is_on,)))
