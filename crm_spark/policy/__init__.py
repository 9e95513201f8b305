"""A policy: raw features in, a distribution over actions out.

This package is copied into every logged model under a name of its own, so it uses relative imports only.
"""
