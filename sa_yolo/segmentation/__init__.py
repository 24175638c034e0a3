"""Polygons from boxes and clicks, with SAM 2.1. Only `sam` imports torch."""
