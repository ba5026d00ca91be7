"""The model and the programs of `benchmarks.gpu_code`."""
