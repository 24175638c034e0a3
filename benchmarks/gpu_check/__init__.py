"""A single command that verifies the package on a GPU, and writes an HTML report."""
