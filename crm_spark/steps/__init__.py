"""The steps: each reads, calls the layers below, and writes."""
