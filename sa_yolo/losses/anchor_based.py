"""The loss of YOLOv5 and YOLOv7."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.config.settings import LossGains
from sa_yolo.losses.anchor_matching import AnchorMatches
from sa_yolo.losses.ignored_regions import mask_ignored_classes, mask_points_in_boxes
from sa_yolo.losses.iou import BoxLoss, complete_iou_loss
from sa_yolo.losses.outputs import AnchorOutput
from sa_yolo.losses.terms import LossTerms, Targets, apply_loss_weights

_OBJECTNESS_WEIGHTS = {3: (4.0, 1.0, 0.4), 4: (4.0, 1.0, 0.25, 0.06)}  # by the number of levels


@dataclass(frozen=True)
class AnchorLoss:
    """The weighted terms `box`, `cls` and `obj`. Each is a mean within a level, summed over the levels.

    It reads no value on the host, so it can be part of a CUDA graph if `match` can.

    Args:
        match: The family's label assignment function.
        class_weight: The published weight, for 80 classes.
        objectness_weight: The published weight, for 640 px.
    """

    match: Callable[[AnchorOutput, Tensor, Tensor], AnchorMatches]
    class_weight: float
    objectness_weight: float

    def __call__(self, output: AnchorOutput, targets: Targets, box_loss: BoxLoss, loss_weights: LossGains) -> LossTerms:
        matches = self.match(output, targets.boxes, targets.labels)
        image_count, prediction_count = output.logits.shape[:2]
        class_count = output.logits.shape[2] - 5
        match_indices = matches.images * prediction_count + matches.predictions  # indices into the flattened batch
        logits = output.logits.flatten(0, 1).index_select(0, match_indices)
        boxes = output.boxes.flatten(0, 1).index_select(0, match_indices)
        true_boxes = targets.boxes[matches.images, matches.boxes]
        true_labels = targets.labels[matches.images, matches.boxes]

        one_hot = (true_labels[:, None] == torch.arange(class_count, device=logits.device)).to(logits.dtype)
        class_losses = functional.binary_cross_entropy_with_logits(logits[:, 5:], one_hot, reduction="none")

        # The objectness target is a matched anchor's current overlap, and zero elsewhere.
        overlaps = (1 - complete_iou_loss(boxes.detach(), true_boxes)).relu() * matches.is_match
        objectness = logits.new_zeros(image_count * prediction_count).scatter_reduce_(
            0, match_indices, overlaps, "amax"
        )
        objectness_losses = functional.binary_cross_entropy_with_logits(
            output.logits[..., 4], objectness.view(image_count, prediction_count), reduction="none"
        )

        ignored = _mask_ignored_predictions(output, targets, class_count)
        class_losses = class_losses.masked_fill(ignored.flatten(0, 1)[match_indices] & (one_hot == 0), 0)
        is_match = matches.is_match.to(logits.dtype)
        match_counts = (
            torch.zeros_like(objectness).scatter_add_(0, match_indices, is_match).view(image_count, prediction_count)
        )
        is_unknown = ignored.any(2) & (match_counts == 0)
        objectness_losses = torch.where(is_unknown, _compute_absence_losses(output, ignored), objectness_losses)

        level_sizes = [rows * columns * output.anchors.shape[1] for rows, columns, _ in output.levels]
        level_counts = [part.sum().expand(part.shape[1]) for part in match_counts.split(level_sizes, 1)]
        match_weights = is_match / torch.cat(level_counts)[matches.predictions].clamp(min=1)
        by_level = zip(objectness_losses.split(level_sizes, 1), _OBJECTNESS_WEIGHTS[len(level_sizes)], strict=True)
        class_weight = 1 if class_count > 1 else 0  # with one class, objectness is the score
        terms = {
            "box": (match_weights * box_loss(boxes, true_boxes, targets.progress, matches.is_match)).sum(),
            "cls": (match_weights * class_losses.mean(1)).sum() * class_weight,
            "obj": torch.stack([part.mean() * weight for part, weight in by_level]).sum(),
        }
        return apply_loss_weights(loss_weights, terms, self._compute_default_weights(output, class_count))

    def _compute_default_weights(self, output: AnchorOutput, class_count: int) -> dict[str, float]:
        """Return the default weights, scaled from 80 classes, 640 px and three levels to this model and input size."""
        rows, columns, stride = output.levels[0]
        area = rows * columns * stride**2 / 640**2
        weights = {"box": 0.05, "cls": self.class_weight * class_count / 80, "obj": self.objectness_weight * area}
        return {name: weight * 3 / len(output.levels) for name, weight in weights.items()}


def _mask_ignored_predictions(output: AnchorOutput, targets: Targets, class_count: int) -> Tensor:
    """Return a (batch, predictions, classes) mask of the anchor points that are in a region of that class."""
    by_level = []
    for rows, columns, stride in output.levels:
        cells = torch.cartesian_prod(*(torch.arange(size, device=targets.boxes.device) for size in (rows, columns)))
        by_level.append((cells.flip(1) + 0.5) * stride)
    centres = torch.cat(by_level).to(targets.boxes)
    images = zip(targets.boxes, targets.labels, strict=True)  # one at a time, to bound the box-by-point mask
    ignored = torch.stack(
        [mask_ignored_classes(mask_points_in_boxes(centres, boxes), labels, class_count) for boxes, labels in images]
    )
    return ignored.repeat_interleave(output.anchors.shape[1], 1)


def _compute_absence_losses(output: AnchorOutput, ignored: Tensor) -> Tensor:
    """Return the (batch, predictions) cross-entropy of the classes that are not ignored, with a target of zero.

    Objectness is shared by all classes, so "no object" would supervise the ignored ones too. Dropping the loss would
    leave merged datasets, in which every image may have an unlabelled class, with no negative samples.
    """
    objectness = output.logits[..., 4:5]
    class_logits = output.logits[..., 5:]
    # log(1 - s(a) s(b)) = log(s(-a) + s(a) s(-b)), which stays finite for confident predictions
    log_absence = torch.logaddexp(
        functional.logsigmoid(-objectness), functional.logsigmoid(objectness) + functional.logsigmoid(-class_logits)
    )
    return -log_absence.masked_fill(ignored, 0).sum(2)
