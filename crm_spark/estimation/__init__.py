"""Statistics, and every estimate, bound and verdict as a pure function of them. No I/O."""
