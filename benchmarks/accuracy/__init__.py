"""Accuracy benchmarks: against Ultralytics and DETR, and of single features."""
