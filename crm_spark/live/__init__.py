"""Deciding for live traffic by the registry's aliases. It needs no Spark."""
