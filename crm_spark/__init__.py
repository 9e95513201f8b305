"""Learn and gate decision policies from logged bandit feedback."""
