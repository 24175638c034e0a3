"""The PyTorch runtime for checkpoints, and its engine that keeps inference on a GPU."""
