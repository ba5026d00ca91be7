"""Runs a script with no repairs, but with the bridge, without which a current JAX cannot use jax-metal at all."""

import runpy
import sys

import metalsafe

metalsafe.disable()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
