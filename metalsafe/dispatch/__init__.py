"""The way from a JAX call to a repaired program or a plan."""
