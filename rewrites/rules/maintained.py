"""Rules for the wrong values of the maintained plugins."""
