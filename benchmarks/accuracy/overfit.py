"""Check that a model family can overfit: its AP50 on the few synthetic scenes that it was trained on."""

import argparse
from pathlib import Path

import numpy as np
import torch

import sa_yolo
from sa_yolo.config.settings import LossGains
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.postprocessing import select_detections
from sa_yolo.data.loading.augmentation import ImageSample
from sa_yolo.data.loading.dataset import collate_batch
from sa_yolo.data.synthetic import SCENE_SIZE, draw_scene
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE, evaluate_detections
from sa_yolo.losses.terms import Targets
from sa_yolo.system import hardware

FAMILIES = ("yolo11n", "yolov8n", "yolov5n", "sa-yolov5n-p2-asff-edam", "yolov7", "ssd", "faster-rcnn")


def measure_overfit_ap50(arch: str, steps: int = 150, size: int = 128, count: int = 2) -> float:
    """Return the AP50 after `steps` steps on one batch of `count` scenes, at an input size of `size` px."""
    torch.manual_seed(0)
    device = hardware.get_default_device()
    letterbox = Letterbox(SCENE_SIZE, SCENE_SIZE, size)
    ground_truth = []
    samples = []
    for seed in range(count):
        pixels, boxes = draw_scene("several", np.random.default_rng(seed))
        labels = np.zeros(len(boxes), np.int64)
        ground_truth.append(LabelledImage(Path(), SCENE_SIZE, SCENE_SIZE, Instances(boxes, labels)))
        samples.append(ImageSample(letterbox.create_input(pixels), Instances(letterbox.map_to_input(boxes), labels)))
    batch = collate_batch(list(enumerate(samples)))
    images = batch.images.to(device) / 255

    network = sa_yolo.build_model(arch, 1).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for step in range(steps):
        progress = step / steps
        warm_up = (step + 1) / 10
        decay = 3 * (1 - progress)  # over the last third
        optimizer.param_groups[0]["lr"] = network.adamw_learning_rate * min(warm_up, 1, decay)
        targets = Targets(batch.boxes.to(device), batch.labels.to(device), progress)
        with torch.autocast(device.type, torch.bfloat16, enabled=hardware.has_fast_bfloat16(device.type)):
            terms = network.compute_losses(images, targets, LossGains())
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()

    with torch.no_grad():
        output = network(images)  # in training mode: the running statistics lag by many steps
    candidates = zip(output.boxes.cpu().numpy(), output.scores.cpu().numpy(), strict=True)
    detections = [select_detections(letterbox, boxes, scores, MIN_EVALUATION_SCORE) for boxes, scores in candidates]
    return evaluate_detections(ground_truth, detections, ["oil"]).metrics["map50"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=FAMILIES)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--size", type=int, default=128)
    options = parser.parse_args(arguments)
    for arch in options.architectures:
        print(f"{arch}: AP50 {measure_overfit_ap50(arch, options.steps, options.size):.3f}", flush=True)


if __name__ == "__main__":
    main()
