"""The steps of a plan, as they run."""
