"""Our own checkpoints, which keep the rules: a manifest and some tensors, as a file or as a dict of arrays."""
