"""`metalsafe selftest`: tries every rule on this machine's GPU, and measures it for the cost model."""
