"""The machine that a program is compiled for: its devices, speeds and transfers."""
