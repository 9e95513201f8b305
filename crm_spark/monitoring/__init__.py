"""Watching a live log: its broken days, and the champion beside its holdout."""
