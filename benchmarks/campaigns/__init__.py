"""Simulated campaigns with a known truth, beside the uplift libraries."""
