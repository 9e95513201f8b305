"""The nightly loop in simulated shops, beside Vowpal Wabbit and a plain Thompson sampler."""
