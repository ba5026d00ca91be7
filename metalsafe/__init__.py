"""Runs JAX on a Mac's GPU with the same result as on the CPU."""
