"""A training step with a feature distillation loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.config.settings import LossGains
from sa_yolo.data.loading.dataset import DetectionBatch
from sa_yolo.data.loading.loader import TrainingLoader
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.models.yolo import Yolo
from sa_yolo.system.cuda_graph import run_concurrently
from sa_yolo.training.distillation import DISTILLED_LEVELS, Teacher
from sa_yolo.training.step import ImageNormalizer, TrainingStep, pad_boxes

_FEATURE_LOSS_WEIGHT = 50.0  # makes the term a few times as large as the detection loss
_RIDGE = 0.1  # as a fraction of the student's mean variance


class DistillationStep(TrainingStep):
    """Adds the term `feature`. With unlabelled images, each step also takes a batch of those."""

    network: Yolo

    def __init__(
        self,
        network: Yolo,
        gains: LossGains,
        scale: ImageNormalizer,
        compiles: bool,
        teacher: Teacher,
        unlabelled: TrainingLoader | None,
    ) -> None:
        super().__init__(network, gains, scale, compiles=False)
        self._backbone: Callable[..., Any] = network.backbone.forward
        self._detect: Callable[..., Any] = network.run_neck_and_heads
        if compiles:
            self._backbone = torch.compile(self._backbone, dynamic=False)
            self._detect = torch.compile(self._detect, dynamic=False)
        self.teacher = teacher
        self.unlabelled = unlabelled
        self._unlabelled_batches: Iterator[DetectionBatch] | None = None

    def start_epoch(self, epoch: int) -> None:
        if self.unlabelled is not None:
            self.unlabelled.sampler.set_epoch(epoch)
            self._unlabelled_batches = iter(self.unlabelled)

    def extend_batch(self, batch: DetectionBatch) -> DetectionBatch:
        if self._unlabelled_batches is None:
            return batch
        return _concatenate_batches(batch, next(self._unlabelled_batches))

    def compute_losses(self, images: Tensor, targets: Targets, labelled_count: int) -> LossTerms:
        inputs = self.scale(images)
        # Unlabelled images have boxes only if the teacher is a detector, which gives them pseudo-labels.
        part = slice(None if self.teacher.checkpoint else labelled_count)

        def run_student() -> Any:
            maps = self._backbone(inputs)
            output = self._detect({level: x[part] for level, x in maps.items()})
            masks = None if targets.masks is None else targets.masks[part]
            part_targets = Targets(targets.boxes[part], targets.labels[part], targets.progress, masks)
            return maps, self.network.compute_losses(inputs[part], part_targets, self.loss_weights, output)

        @torch.no_grad()
        def run_teacher() -> Any:
            return self.teacher.backbone(inputs)

        (maps, terms), teacher_maps = run_concurrently([run_student, run_teacher], inputs.device)
        levels = [level for level in DISTILLED_LEVELS if level in teacher_maps]
        by_level = compute_feature_losses([(maps[level], teacher_maps[level]) for level in levels])
        return terms | {"feature": _FEATURE_LOSS_WEIGHT * by_level.mean()}


def compute_feature_losses(map_pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return, for each pair of a student's and a teacher's feature maps (batch, channels, height, width), the loss.

    It is one minus the mean cosine between the teacher's features and their best linear prediction from the student's.
    The linear map is solved for on each batch by ridge regression, so there is no adapter to train, save or resume.
    """
    device = map_pairs[0][0].device
    with torch.autocast(device.type, enabled=False):
        students = [_flatten_and_center(student_map.float()) for student_map, _ in map_pairs]
        with torch.no_grad():
            solvers = [partial(_fit_projection, x, pair[1]) for x, pair in zip(students, map_pairs, strict=True)]
            solutions = run_concurrently(solvers, device)
        cosines = [
            functional.cosine_similarity(student @ projection, teacher).mean()
            for student, (projection, teacher) in zip(students, solutions, strict=True)
        ]
        return 1 - torch.stack(cosines)


def _fit_projection(student: Tensor, teacher_map: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ridge regression's coefficients, and its targets: the teacher's standardized features."""
    teacher = _flatten_and_center(teacher_map.float())
    teacher = teacher / (teacher.std(0) + 1e-5)  # or a few large channels would dominate
    covariance = student.T @ student
    variances = covariance.diagonal()
    variances += _RIDGE * variances.mean() + 1e-6
    lower, _ = torch.linalg.cholesky_ex(covariance)  # `cholesky` and `solve` would wait for the GPU
    intermediate = torch.linalg.solve_triangular(lower, student.T @ teacher, upper=False)
    return torch.linalg.solve_triangular(lower.T, intermediate, upper=True), teacher


def _flatten_and_center(x: Tensor) -> Tensor:
    """Return one row for each spatial position of each image, minus the mean row."""
    cells = x.permute(0, 2, 3, 1).flatten(0, 2)
    return cells - cells.mean(0)


def _concatenate_batches(first: DetectionBatch, second: DetectionBatch) -> DetectionBatch:
    """Return one batch on the device of `first`."""
    box_count = max(first.labels.shape[1], second.labels.shape[1])
    pairs = zip(pad_boxes(first, box_count), pad_boxes(second, box_count), strict=True)
    return DetectionBatch(
        *(
            torch.cat([head, tail.to(head.device, non_blocking=True)])
            for head, tail in pairs
            if head is not None and tail is not None
        )
    )
