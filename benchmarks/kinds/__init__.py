"""Pages and prices with a known truth."""
