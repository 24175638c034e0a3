"""A pretrained baseline: DETR-R50 with COCO weights, fine-tuned for a fixed time and evaluated by sa_yolo's evaluator.

It needs the transformers package, and downloads 167 MB once. The learning rates are those of the DETR paper (Carion et
al., 2020). It uses sa_yolo's augmentation without mosaic, and bfloat16 wherever sa_yolo would.
"""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.ops import box_convert

from benchmarks.accuracy import defects
from sa_yolo.config.settings import Augmentation
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.postprocessing import select_detections
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import dataset, heuristics
from sa_yolo.data.loading.augmentation import Augmenter
from sa_yolo.evaluation.metrics import MIN_EVALUATION_SCORE
from sa_yolo.system import hardware

WEIGHTS = "facebook/detr-resnet-50"
_LEARNING_RATE = 1e-4
_BACKBONE_LEARNING_RATE = 1e-5
_FULL_RATE_FRACTION = 0.8  # of the training time; the learning rates then drop to a tenth
_BATCH_SIZE = 4
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)


def load_pretrained(class_count: int) -> Any:
    """Load DETR with an auxiliary loss after each decoder layer, as in the paper."""
    from transformers import DetrForObjectDetection

    changes = {"num_labels": class_count, "auxiliary_loss": True}
    no_fetched_code = {"use_safetensors": True, "use_kernels": False}
    return DetrForObjectDetection.from_pretrained(WEIGHTS, ignore_mismatched_sizes=True, **changes, **no_fetched_code)


def iterate_batches(images: list[LabelledImage], cache: ImageCache, seed: int) -> Iterator[dataset.DetectionBatch]:
    """Yield training batches indefinitely."""
    augmenter = Augmenter(Augmentation(mosaic=0), heuristics.compute_input_size(images, cache.size))
    samples = dataset.TrainingDataset(images, cache, augmenter, seed, epochs=0)
    for epoch in itertools.count():
        sampler = dataset.EpochSampler(len(images), seed, epoch, rank=0, world_size=1)
        yield from DataLoader(samples, _BATCH_SIZE, sampler=sampler, collate_fn=dataset.collate_batch)


def convert_targets(batch: dataset.DetectionBatch, device: torch.device) -> list[dict[str, Tensor]]:
    """Convert the boxes to DETR's format: centre and size, normalized by the input size."""
    height, width = batch.images.shape[2:]
    boxes = box_convert(batch.boxes, "xyxy", "cxcywh") / torch.tensor([width, height] * 2)
    return [
        {"class_labels": labels[labels >= 0].to(device), "boxes": image_boxes[labels >= 0].to(device)}
        for image_boxes, labels in zip(boxes, batch.labels, strict=True)
    ]


def run_model(model: Any, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
    """Run `model` on uint8 images of shape (batch, 3, height, width)."""
    device = model.device
    mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (_MEAN, _STD))
    with torch.autocast(device.type, torch.bfloat16, enabled=hardware.has_fast_bfloat16(device.type)):
        return model(pixel_values=(images.to(device) / 255 - mean) / std, labels=targets)


def keep_heads_in_float32(model: Any) -> None:
    """Disable autocast in the heads. bfloat16 would round coordinates to 2 px, too coarse for small defects."""
    for head in (model.bbox_predictor, model.class_labels_classifier):
        float32_forward = torch.autocast(model.device.type, enabled=False)(head.forward)
        head.forward = lambda hidden, float32_forward=float32_forward: float32_forward(hidden.float())


def fine_tune(model: Any, source: Iterator[dataset.DetectionBatch], minutes: float) -> int:
    """Train for `minutes`, and return the number of steps."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    backbone = [weight for name, weight in weights.items() if "backbone" in name]
    rest = [weight for name, weight in weights.items() if "backbone" not in name]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": backbone}], weight_decay=1e-4, fused=True)
    model.train()
    started = time.perf_counter()
    step_count = 0
    while (progress := (time.perf_counter() - started) / (60 * minutes)) < 1:
        for group, learning_rate in zip(optimizer.param_groups, (_LEARNING_RATE, _BACKBONE_LEARNING_RATE), strict=True):
            group["lr"] = learning_rate if progress < _FULL_RATE_FRACTION else learning_rate / 10
        batch = next(source)
        run_model(model, batch.images, convert_targets(batch, model.device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        step_count += 1
    return step_count


@torch.no_grad()
def detect_objects(model: Any, image: LabelledImage, cache: ImageCache) -> Instances:
    """Predict one image. NMS removes the duplicates that a briefly trained DETR still produces."""
    letterbox = Letterbox(image.width, image.height, cache.size, "tight")
    input_image = torch.from_numpy(letterbox.create_input(cache.load_image(image))).permute(2, 0, 1)
    output = run_model(model.eval(), input_image[None])
    boxes = box_convert(output.pred_boxes[0], "cxcywh", "xyxy").cpu().numpy() * np.float32(letterbox.input_size * 2)
    scores = output.logits[0].softmax(1)[:, :-1]  # the last class is "no object"
    return select_detections(letterbox, boxes, scores.cpu().numpy(), MIN_EVALUATION_SCORE)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with val and test splits")
    parser.add_argument("--minutes", type=float, required=True, help="the time to train for")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    data = read_dataset(options.data)
    cache = ImageCache(options.image_size)
    model = load_pretrained(len(data.class_names)).to(hardware.get_default_device(), memory_format=torch.channels_last)
    keep_heads_in_float32(model)
    step_count = fine_tune(model, iterate_batches(data.splits["train"], cache, options.seed), options.minutes)
    print(f"{step_count} steps of {_BATCH_SIZE} images, with {torch.get_num_threads()} thread(s)")
    for split in ("val", "test"):
        detections = [detect_objects(model, image, cache) for image in data.splits[split]]
        print(defects.format_table({split: defects.compute_metrics(data, split, detections)}))


if __name__ == "__main__":
    main()
