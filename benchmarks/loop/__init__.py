"""The nightly loop in simulated shops, beside Vowpal Wabbit."""
