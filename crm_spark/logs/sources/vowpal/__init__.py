"""Vowpal Wabbit's log formats, as text and as DSJSON."""
