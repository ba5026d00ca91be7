"""The engine's own form of a program, and the passes that read, analyse and write it."""
