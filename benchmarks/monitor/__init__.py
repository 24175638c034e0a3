"""Benchmarks of `sa-yolo watch`: synthetic replays, filmed scenes, load, memory and kills."""
