"""One record for each plugin. rewrites/support.py has their operations, and docs/compatibility.md the sources."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Plugin:
    distribution: str
    platform: str  # its name in JAX
    macos: tuple[int, int]  # the oldest that it runs on
    is_default: bool = True  # whether JAX chooses it without JAX_PLATFORMS
    is_maintained: bool = True
    version: str | None = None  # the oldest that metalsafe works with
    jax: tuple[str, str] | None = (
        None  # the oldest and newest JAX that can drive it unaided, if its metadata does not say
    )
    stablehlo: str | None = None  # the newest that it reads, if that is older than jaxlib's
    # Quirks outside its programs' operations:
    hides_uint64: bool = False  # uint64 must be passed as int64
    refuses_sharding_marks: bool = False  # the custom call by which later JAX marks a result's sharding
    crashes_on_restart: bool = False  # after jax.clear_backends
    crashes_on_memory_analysis: bool = False


JAX_METAL = Plugin(
    "jax-metal",
    "METAL",
    (14, 4),
    is_maintained=False,
    version="0.1.1",
    jax=("0.4.34", "0.5.0"),
    stablehlo="0.19.0",
    hides_uint64=True,
    refuses_sharding_marks=True,
    crashes_on_restart=True,
    crashes_on_memory_analysis=True,
)
_ALL = (
    JAX_METAL,
    Plugin("jax-mps", "mps", (14, 0)),
    Plugin("metaljax", "metal", (14, 0), is_default=False),
    Plugin("jax-graft", "mtl", (26, 0)),
    Plugin("applejax", "mps", (14, 0)),
    Plugin("jax-metallib", "mps", (13, 0)),
)
PLUGINS = {plugin.distribution: plugin for plugin in _ALL}
APPLE_PLATFORMS = frozenset(plugin.platform for plugin in _ALL)


@dataclasses.dataclass(frozen=True)
class Bridge:
    """What lets a later JAX drive a plugin. metalsafe/bridge has the code."""

    plugin: Plugin
    version: int  # raise it with any change that could alter a trial's verdict, or what the guard has learned
    interface: tuple[int, int]  # the version of the PJRT C API that the plugin must have
    newest_jax: str  # that it was tested with; the `metal` extra installs no later one


BRIDGE = Bridge(JAX_METAL, version=1, interface=(0, 47), newest_jax="0.12.2")
