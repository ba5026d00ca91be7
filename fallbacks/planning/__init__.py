"""Decides where each operation runs, and makes the plan."""
