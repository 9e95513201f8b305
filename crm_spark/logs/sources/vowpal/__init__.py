"""Vowpal Wabbit's log formats: `vw`, `vw_adf` and `dsjson`."""
