"""Our speed and scale, beside the peers and the hardware's limits."""
