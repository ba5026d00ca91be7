"""Random programs, run through metalsafe on the emulated GPU and on the CPU. See `python -m fuzz --help`."""
