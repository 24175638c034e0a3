"""Benchmarks of the fused ops: speed and memory, alone and in a model, and the compiled kernels' resource usage."""
