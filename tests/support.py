"""Helpers that tests share: running commands, and building images and detections."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from sa_yolo.cli import main
from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.synthetic import draw_scene

ROOT = Path(__file__).parents[1]
TINY = ["--model.arch=sa-yolo11n", "--data.image_size=64", "--data.batch_size=8", "--model.pretrained=none"]
TINY_SETTINGS = {"arch": "sa-yolo11n", "image_size": 64, "pretrained": "none"}


def run_cli(*arguments):
    """Run a `sa-yolo` command in this process, and assert that it succeeds."""
    assert main([str(argument) for argument in arguments]) == 0


def run_failing_cli(capsys, *arguments):
    """Run a `sa-yolo` command, assert that it exits with 1, and return its standard error."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 1
    return capsys.readouterr().err


def start_python(*arguments, **variables):
    paths = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def run_python(*arguments, **variables):
    process = start_python(*arguments, **variables)
    output, errors = process.communicate(timeout=540)
    assert process.returncode == 0, output + errors
    return output


def read_history(run_directory):
    """Return the rows of a run's metrics.csv."""
    with open(Path(run_directory) / "metrics.csv") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def build_labelled_image(boxes, labels, size=(640, 480), path="a.jpg"):
    return LabelledImage(Path(path), *size, build_detections(boxes, [], labels))


def build_detections(boxes, scores, labels):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Instances(boxes, np.array(labels, np.int64), np.array(scores, np.float32))


BLANK = np.uint8(170)  # a grey level without detections; black could be detected as oil


def write_video(path, frames, fps=10):
    height, width = frames[0].shape[:2]
    codec = "MJPG" if str(path).endswith(".avi") else "mp4v"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, (width, height))
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()


def draw_stain_scene(seed=1):
    """Return an image with one large stain that no test trains on, and the stain's box."""
    pixels, boxes = draw_scene("cluttered", np.random.default_rng(9000 + seed))
    return pixels, boxes[0]


def compute_top_iou(prediction, box):
    """Return the IoU of the top-scoring detection with the ground truth `box`."""
    return compute_pairwise_iou(prediction.boxes[:1], np.array([box], np.float32)).max(initial=0)
