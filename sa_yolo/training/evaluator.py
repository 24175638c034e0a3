"""Evaluate a network on a split, batch by batch, inside Lightning's loops."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sa_yolo.config.settings import LossGains, ModelSettings
from sa_yolo.core.instances import Instances
from sa_yolo.core.metadata import ClassThreshold, ModelMetadata
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.evaluation.metrics import HEADLINE_METRICS, MIN_EVALUATION_SCORE, Evaluation, evaluate_detections
from sa_yolo.evaluation.thresholds import fit_thresholds_to_detections
from sa_yolo.inference.engine import Candidates, HostEngine, PendingCandidates
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inference.predictor import Predictor, compute_throughput
from sa_yolo.losses.terms import UNSCALED_PROGRESS, Targets
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.layers.packed import pack_convolutions
from sa_yolo.system import hardware
from sa_yolo.system.parallel_batch import ParallelBatchRunner
from sa_yolo.torch_inference.candidates import compact_outputs, get_threshold_tensor
from sa_yolo.torch_inference.engine import DeviceEngine
from sa_yolo.torch_inference.graphs import SharedGraphRunner
from sa_yolo.torch_inference.selection import should_use_cuda_graphs
from sa_yolo.training.data_setup import ResolvedData
from sa_yolo.training.loss_log import name_losses
from sa_yolo.training.step import ImageNormalizer, pad_boxes_for_graph


class SplitResult(NamedTuple):
    evaluation: Evaluation
    indices: list[int]  # of its images in their split
    metrics: dict[str, float]  # the losses and the headline metrics, named for a logger
    fps: float


class _BatchDetections(NamedTuple):
    detections: list[Instances]
    single_pass: list[Instances]  # those without TTA, if thresholds are being fitted for a model that has it


class _BatchResult(NamedTuple):
    indices: list[int]
    detections: _BatchDetections
    losses: dict[str, float]


class _Model:
    """The network at the Trainer's precision, on any thread. Create it under the Trainer's autocast."""

    def __init__(self, network: DetectionModel, scale: ImageNormalizer, gains: LossGains, device: torch.device) -> None:
        self.network = network
        self.scale = scale
        self.gains = gains
        self.device = device
        self.loss_names: list[str] = []
        self._autocast = (device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))

    def predict(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the `Candidates` tensors of uint8 (batch, height, width, 3)."""
        with self._enter_autocast():
            return self.network.list_candidates(self.network(self.scale(inputs.permute(0, 3, 1, 2))))

    def predict_with_losses(self, images: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Return the `Candidates` tensors and the loss terms. The loss is that of whole images, with tiles too."""
        with self._enter_autocast():
            images = self.scale(images)
            output = self.network(images)
            terms = self.network.compute_losses(images, Targets(boxes, labels, UNSCALED_PROGRESS), self.gains, output)
            self.loss_names = list(terms)
            return *self.network.list_candidates(output), torch.stack(list(terms.values()))

    def _enter_autocast(self) -> torch.autocast:
        # A CUDA graph must contain the weights' casts, or it would replay those of an earlier epoch.
        return torch.autocast(*self._autocast, cache_enabled=False)


class _EagerRunner:
    """Runs the network eagerly, and copies every candidate to the host."""

    def __init__(self, model: _Model) -> None:
        self.model = model
        lanes = ParallelBatchRunner()

        @torch.inference_mode()
        def predict(inputs: np.ndarray) -> Candidates:
            return _convert_to_arrays(*model.predict(torch.from_numpy(inputs).to(model.device)))

        self.engine = HostEngine(partial(lanes.run_batch, predict) if model.device.type == "cpu" else predict)

    def get_inputs(self, batch: DetectionBatch) -> np.ndarray:
        return batch.images.permute(0, 2, 3, 1).cpu().numpy()

    def submit(self, batch: DetectionBatch, min_score: float) -> tuple[PendingCandidates, Tensor]:
        *outputs, losses = self.model.predict_with_losses(batch.images, batch.boxes, batch.labels)
        candidates = list(zip(*_convert_to_arrays(*outputs), strict=True))
        return lambda: candidates, losses


class _GraphRunner:
    """Runs the network, the loss and candidate selection as one CUDA graph, which reads the weights in place."""

    def __init__(self, model: _Model) -> None:
        self.model = model

        def evaluate_batch(images: Tensor, boxes: Tensor, labels: Tensor, min_score: Tensor) -> list[Tensor]:
            *outputs, losses = model.predict_with_losses(images, boxes, labels)
            return [*compact_outputs(outputs, min_score), losses]

        self.graphs = SharedGraphRunner(evaluate_batch, model.device)
        self.engine = DeviceEngine(model.predict, model.device)

    def get_inputs(self, batch: DetectionBatch) -> Tensor:
        return batch.images.permute(0, 2, 3, 1)

    def submit(self, batch: DetectionBatch, min_score: float) -> tuple[PendingCandidates, Tensor]:
        images, boxes, labels, *_ = pad_boxes_for_graph(batch)  # padding the images too would change the loss
        threshold = get_threshold_tensor(min_score, self.model.device)
        with self.graphs.run(images, boxes, labels, threshold) as (table, *prototypes, losses):
            return self.engine.downloader.start_download(table, len(images), *prototypes), losses.clone()


class SplitEvaluator:
    """Evaluates a network on val or test: `start`, `add` for each batch, then `finish`. One serves a Trainer run.

    The weights may change in place until the first `add` of a pass, and again after the last.
    """

    def __init__(
        self,
        network: DetectionModel,
        scale: ImageNormalizer,
        data: ResolvedData,
        settings: ModelSettings,
        device: torch.device,
        precision: str,
    ) -> None:
        self.network = network
        self.scale = scale
        self.data = data
        self.settings = settings
        self.device = device
        self.precision = precision
        self.uses_graphs = (
            device.type == "cuda"
            and network.spec.has_fixed_shapes
            and should_use_cuda_graphs(settings.cuda_graphs, network.spec, device, includes_loss=True)
        )
        self._runner: _EagerRunner | _GraphRunner | None = None

    def start(
        self, split: str, metadata: ModelMetadata, is_fitting: bool, thresholds: tuple[ClassThreshold, ...] = ()
    ) -> None:
        """Begin a pass. Without `thresholds`, test uses the model's, and val fits them again."""
        self.split = split
        if split == "test" and not thresholds:
            thresholds = metadata.get_class_thresholds(bool(self.settings.second_look))
        self._thresholds = thresholds
        self._fits_single_pass = bool(self.settings.second_look) and not thresholds
        self.single_pass_thresholds: tuple[ClassThreshold, ...] = ()  # `finish` fits them, for a model with TTA
        self._metadata = metadata
        self._is_fitting = is_fitting
        self._indices: list[list[int]] = []
        self._detections: list[_BatchDetections] = []
        self._losses: list[Tensor] = []
        self._seconds: list[float] = []
        self._pending: Callable[[], _BatchDetections] | None = None
        self._release_runner()

    def add(self, batch: DetectionBatch) -> None:
        """In training, NMS on the previous batch overlaps the network on this one."""
        indices = batch.indices.tolist()
        if self._runner is None:
            self._runner = self._create_runner()
            if self.uses_graphs and not self._is_fitting and not self.data.tile_size:
                self._submit(self._runner, batch, MIN_EVALUATION_SCORE)  # so that the first batch includes the capture
        started = time.perf_counter()
        pending, losses = self._submit(self._runner, batch, MIN_EVALUATION_SCORE)
        self._collect_pending()
        self._pending = pending
        if not self._is_fitting:
            self._collect_pending()
        self._indices.append(indices)
        self._losses.append(losses)
        self._seconds.append(time.perf_counter() - started)

    def predict(self, batch: DetectionBatch) -> list[Prediction]:
        """Return the batch's detections at the model's thresholds. They are not accumulated for `finish`."""
        self._runner = self._runner or self._create_runner()
        pending, _ = self._submit(self._runner, batch, None)
        images = [self.data.get_images(self.split)[index] for index in batch.indices.tolist()]
        return [
            Prediction(
                detections.boxes,
                detections.labels,
                detections.scores,
                polygons=detections.polygons,
                class_names=self.data.class_names,
                width=image.width,
                height=image.height,
                path=str(image.path),
            )
            for image, detections in zip(images, pending().detections, strict=True)
        ]

    def finish(self, process_count: int) -> SplitResult:
        """Gather the detections of all processes, and evaluate them."""
        assert self._runner is not None, "finish requires at least one batch"
        self._collect_pending()
        names = self._runner.model.loss_names
        self._release_runner()
        batch_losses = [dict(zip(names, row, strict=True)) for row in torch.stack(self._losses).tolist()]
        local_batches = list(map(_BatchResult, self._indices, self._detections, batch_losses))
        batches = _gather_batches(local_batches, process_count)
        detections: dict[int, Instances] = {}
        single_pass: dict[int, Instances] = {}
        for batch in batches:
            detections.update(zip(batch.indices, batch.detections.detections, strict=True))
            single_pass.update(zip(batch.indices, batch.detections.single_pass, strict=self._fits_single_pass))
        indices = sorted(detections)
        images = [self.data.get_images(self.split)[index] for index in indices]
        if self._fits_single_pass:
            self.single_pass_thresholds = fit_thresholds_to_detections(
                images,
                [single_pass[index] for index in indices],
                len(self.data.class_names),
                self.settings.alarm_recall,
            )
        evaluation = evaluate_detections(
            images,
            [detections[index] for index in indices],
            self.data.class_names,
            self._thresholds or None,
            self.settings.alarm_recall,
            self._metadata.confidence,
            self._metadata.has_masks and not self._is_fitting,
        )
        losses = {
            name: sum(batch.losses[name] * len(batch.indices) for batch in batches) / len(indices)
            for name in batches[0].losses
        }
        headline = {f"{self.split}/{name}": evaluation.metrics[name] or 0.0 for name in HEADLINE_METRICS}
        headline |= evaluation.get_mask_metrics(self.split)
        fps = compute_throughput(list(zip(map(len, self._indices), self._seconds, strict=True)))
        return SplitResult(evaluation, indices, name_losses(self.split, losses) | headline, fps)

    def _create_runner(self) -> _EagerRunner | _GraphRunner:
        network = self.network
        # In training, a fused copy is worth its cost only if each image takes several eager passes.
        has_extra_passes = self.data.tile_size or self.settings.second_look
        if not self._is_fitting or (has_extra_passes and not self.uses_graphs):
            network = _copy_for_inference(network, self.device, self.precision)
        model = _Model(network, self.scale, self.settings.gains, self.device)
        return _GraphRunner(model) if self.uses_graphs else _EagerRunner(model)

    def _release_runner(self) -> None:
        """Keep only graphs on the training network. A copy of the network would go stale."""
        if self._runner is not None and not (self.uses_graphs and self._runner.model.network is self.network):
            self._runner = None

    def _collect_pending(self) -> None:
        if self._pending is not None:
            self._detections.append(self._pending())
            self._pending = None

    def _submit(
        self, runner: _EagerRunner | _GraphRunner, batch: DetectionBatch, threshold: float | None
    ) -> tuple[Callable[[], _BatchDetections], Tensor]:
        """Enqueue all of the batch's forward passes, so that the result does not depend on later weights.

        A `threshold` of None selects the model's per-class thresholds.
        """
        data = self.data
        predictor = Predictor.from_metadata(
            runner.engine,
            self._metadata,
            data.settings.batch_size,
            threshold,
            max_detections=self.settings.max_detections,
            tile=bool(data.tile_size),
            tile_size=data.tile_size,
            uses_tta=bool(self.settings.second_look),
            decodes_masks=not self._is_fitting,
        )
        images = [data.get_images(self.split)[index] for index in batch.indices.tolist()]
        letterboxes = list(map(data.build_letterbox, images))
        candidates, losses = runner.submit(batch, predictor.min_score)
        single_pass_predictor = replace(predictor, uses_tta=False, decodes_masks=False)
        if not data.tile_size:
            inputs = runner.get_inputs(batch) if predictor.uses_tta else None
            candidates = cache(candidates)  # the first pass of TTA is the single pass
            pending = predictor.submit_batch(letterboxes, inputs, candidates)
            pending_single_pass = single_pass_predictor.submit_batch(letterboxes, None, candidates)
            return lambda: _BatchDetections(pending(), pending_single_pass() if self._fits_single_pass else []), losses
        result = _BatchDetections([], [])
        # One image at a time, because each is decoded at full size. `candidates` is not reused for the whole image: it
        # comes from a reduced decode, so it would differ from what `predict` finds.
        for image, letterbox in zip(images, letterboxes, strict=True):
            prepared_images = [predictor.prepare_file(letterbox, image.path)]
            result.detections.extend(predictor(prepared_images))
            if self._fits_single_pass:
                result.single_pass.extend(single_pass_predictor(prepared_images))
        return lambda: result, losses


def _copy_for_inference(network: DetectionModel, device: torch.device, precision: str) -> DetectionModel:
    """Return a fused copy of `network`, which is faster but cannot be trained or saved."""
    fused = copy.deepcopy(network).fuse()
    fused.to(memory_format=hardware.select_memory_format(device.type, "16" in precision))
    if device.type == "cpu" and precision == "32-true":
        pack_convolutions(fused, torch.float32)
    elif device.type == "cpu" and precision == "bf16-mixed" and hardware.has_fast_bfloat16("cpu"):
        pack_convolutions(fused, torch.bfloat16)
    return fused


def _gather_batches(local_batches: list[_BatchResult], process_count: int) -> list[_BatchResult]:
    """Gather the batches of all ranks. Those that were repeated to pad the shards count once."""
    shards: list[Any] = [local_batches] * process_count
    if process_count > 1:
        torch.distributed.all_gather_object(shards, local_batches)
    distinct = {batch.indices[0]: batch for shard in shards for batch in shard}
    return sorted(distinct.values(), key=lambda batch: batch.indices)


def _convert_to_arrays(*outputs: Tensor) -> Candidates:
    return tuple(output.float().cpu().numpy() for output in outputs)
