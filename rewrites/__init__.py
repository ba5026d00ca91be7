"""The defects of the Apple GPU plugins, and the rules that cure them."""
