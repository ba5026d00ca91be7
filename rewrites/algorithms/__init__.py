"""Array functions that rules are built from. They register nothing."""
