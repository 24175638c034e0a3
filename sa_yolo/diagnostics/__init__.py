"""Diagnostics of the machine and of a model, for `doctor` and `info`."""
