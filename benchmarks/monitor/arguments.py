"""The arguments that select a benchmark's model."""

import argparse
from pathlib import Path

from sa_yolo.monitor.config import WatchConfig


def add_model_arguments(parser: argparse.ArgumentParser, name: str = "model") -> None:
    """Add the model as `name`, which is positional unless it is a flag."""
    parser.add_argument(name, type=Path, help="a checkpoint or an export")
    parser.add_argument("--conf", type=float, help="the confidence threshold; by default the model's")


def build_model_config(options: argparse.Namespace) -> WatchConfig:
    """Return a configuration with the model on the CPU, and without cameras."""
    return WatchConfig(options.model, Path(), (), conf=options.conf, device="cpu")
