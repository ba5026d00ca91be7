"""Every private JAX name that metalsafe uses, and every difference between JAX releases."""

# First, since its import can end by setting up the bridge, which must not find a module of this package half loaded.
import jax  # noqa: F401
