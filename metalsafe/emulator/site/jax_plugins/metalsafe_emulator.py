"""Adds the stand-in GPU by the route that JAX uses to find a real plugin. That is how child processes get it."""


def initialize() -> None:
    from metalsafe.emulator import backend, device, settings

    chosen = settings.inherited()
    if chosen and chosen.depth != "runtime" and not backend.is_registered(chosen.platform):
        device.install(**chosen.options)
