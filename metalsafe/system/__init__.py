"""The machine: what is installed, what is stored, and child processes. Imports no JAX."""
