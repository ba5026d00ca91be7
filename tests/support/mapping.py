"""`shard_map`, wherever this JAX keeps it."""

import importlib

import jax

shard_map = getattr(jax, "shard_map", None) or importlib.import_module("jax.experimental.shard_map").shard_map
