"""Training: every member of a sweep at once, on torch.distributed."""
