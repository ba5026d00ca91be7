"""Every private JAX name that metalsafe uses, and every difference between JAX releases."""
