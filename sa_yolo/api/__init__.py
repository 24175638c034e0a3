"""The Python API. The commands, the studies and the benchmarks all call it. `sa_yolo` exports its names."""
