"""The `metalsafe` command."""
