"""Speed and accuracy benchmarks. docs/benchmarks.md lists their commands."""
