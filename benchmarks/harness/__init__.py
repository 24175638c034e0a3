"""Shared benchmark infrastructure: timers, worker processes, synthetic models and inputs, and result files."""
