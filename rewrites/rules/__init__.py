"""The defects and their rules, one family in each file."""
