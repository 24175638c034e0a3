"""Track the best epoch of a run, also across a resume that changes the validation data."""

import hashlib
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sa_yolo.core.instances import Instances
from sa_yolo.core.metadata import METADATA_KEY
from sa_yolo.evaluation.metrics import Evaluation, evaluate_detections
from sa_yolo.evaluation.runner import detect_images
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.torch_inference.runtime import TorchRuntime
from sa_yolo.training.checkpoint_io import write_with_fallback
from sa_yolo.training.module import DetectionModule

NOT_VALIDATED = -1.0  # the fitness of an epoch with no validation, which any validated epoch beats
# An epoch's number and fitness, its detections, their images' indices in val, and the val digest, as plain values.
EpochRecord = dict[str, Any]


def compute_fitness(evaluation: Evaluation | None) -> float:
    if evaluation is None:
        return NOT_VALIDATED
    return 0.1 * (evaluation.metrics["map50"] or 0.0) + 0.9 * (evaluation.metrics["map50_95"] or 0.0)


def build_record(epoch: int, evaluation: Evaluation | None, image_indices: list[int], digest: str) -> EpochRecord:
    detections = evaluation.detections if evaluation else []
    return {
        "epoch": epoch,
        "fitness": compute_fitness(evaluation),
        "detections": [torch.from_numpy(instances.to_table()) for instances in detections],
        "photos": image_indices,
        "val": digest,
    }


def evaluate_record(record: EpochRecord, module: DetectionModule) -> Evaluation | None:
    if not record.get("detections"):
        return None
    detections = [Instances.from_table(table.numpy()) for table in record["detections"]]
    images = [module.data.get_images("val")[index] for index in record["photos"]]
    return evaluate_detections(images, detections, module.data.class_names, recall=module.settings.alarm_recall)


def compute_val_digest(module: DetectionModule) -> str:
    """Hash the val images, their labels and the input geometry. Fitness is comparable only for equal digests."""
    data = module.data
    digest = hashlib.blake2b(repr((data.image_size, data.padding, data.tile_size)).encode(), digest_size=16)
    if data.tile_size or module.settings.second_look:
        digest.update(b"EMA")  # records without this scored the latest weights, not their EMA, and must be scored again
    for image in data.get_images("val"):
        objects = image.instances
        digest.update(repr((data.prepared.source.get_image_name(image), image.path.stat().st_size)).encode())
        digest.update(objects.boxes.tobytes() + objects.labels.tobytes() + objects.ignored.tobytes())
    return digest.hexdigest()


def adopt_best_checkpoint(source: Path, target: Path, module: DetectionModule, state_key: str) -> EpochRecord:
    """Copy the checkpoint `source` to `target` as a resumed run's best, evaluating it again if its digest is stale.

    The record is read from the file, because a kill between two writes can leave best.ckpt newer than last.ckpt.
    """
    content = torch.load(source, map_location="cpu", weights_only=True)
    state = content.setdefault("callbacks", {}).setdefault(state_key, {"history": [], "best": {}})
    record = state["best"]
    digest = compute_val_digest(module)
    is_current = record.get("epoch") == content["epoch"] + 1 and record.get("val") == digest
    if is_current and source == target:
        return record
    if not is_current:
        evaluation = _evaluate_checkpoint(source, module)
        record = build_record(content["epoch"] + 1, evaluation, list(range(len(evaluation.images))), digest)
        state["best"] = record
        # These images now took part in its selection, so `test` must exclude them.
        metadata = replace(read_checkpoint(source).metadata, seen=module.model.metadata.seen)
        content[METADATA_KEY] |= metadata.as_dict() | {"split": module.model.split}
    stored = io.BytesIO()
    torch.save(content, stored)
    write_with_fallback(target, stored.getbuffer())
    return record


def _evaluate_checkpoint(path: Path, module: DetectionModule) -> Evaluation:
    network = read_checkpoint(path).load_model(module.settings.backend)
    runtime = TorchRuntime(network, module.model.metadata, str(module.device))
    images = module.data.get_images("val")
    detections, _ = detect_images(runtime, images, max_detections=module.settings.max_detections)
    return evaluate_detections(images, detections, module.data.class_names, recall=module.settings.alarm_recall)
