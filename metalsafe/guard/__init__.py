"""Survives the defects that nobody knows yet, and remembers them."""
