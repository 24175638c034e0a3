"""SSD and Faster R-CNN, from torchvision's components, with sa_yolo's resizing and NMS instead of torchvision's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models, ops
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.settings import LossGains
from sa_yolo.losses.ignored_regions import mask_unknown_objectness, merge_into_background
from sa_yolo.losses.terms import LossTerms, Targets, apply_loss_weights
from sa_yolo.models.detection_model import DetectionModel

_SSD_MIN_SIDE = 300  # the smallest input that its last layers accept
_PROPOSAL_COUNT = 300
_CANDIDATE_COUNT = 1000
_UNSAMPLED_LABEL = -1  # of an anchor that is neither an object nor background


class BaselineOutput(NamedTuple):
    boxes: Tensor
    scores: Tensor


class _Baseline(DetectionModel):
    adamw_learning_rate = 0.0002

    def __init__(self, spec: ModelSpec, num_classes: int, detector: nn.Module) -> None:
        super().__init__(spec, num_classes)
        self.detector: Any = detector

    def list_head_inputs(self) -> list[str]:
        return ["detector.backbone"]

    def _normalize_images(self, images: Tensor) -> ImageList:
        mean = images.new_tensor(self.detector.transform.image_mean)[:, None, None]
        std = images.new_tensor(self.detector.transform.image_std)[:, None, None]
        return ImageList((images - mean) / std, [images.shape[2:]] * len(images))

    @torch.no_grad()
    def _adapt_normalization(self, first_conv: Any, mean: list[float], std: list[float]) -> None:
        """Adapt the first convolution, trained with `mean` and `std`, to this detector's input normalization."""
        transform = self.detector.transform
        shift = (torch.tensor(transform.image_mean) - torch.tensor(mean)) / torch.tensor(std)
        gain = torch.tensor(transform.image_std) / torch.tensor(std)
        if first_conv.bias is not None:  # without one, a batch norm follows, and learns the shift
            first_conv.bias += first_conv.weight.sum((2, 3)) @ shift
        first_conv.weight *= gain[:, None, None]

    @staticmethod
    def _convert_targets(targets: Targets, scale: float = 1.0) -> list[dict[str, Tensor]]:
        """Return `targets` in torchvision's format, in which label 0 is the background."""
        pairs = zip(targets.boxes, targets.labels, strict=True)
        return [{"boxes": boxes[labels >= 0] * scale, "labels": labels[labels >= 0] + 1} for boxes, labels in pairs]


class Ssd(_Baseline):
    """SSD with VGG-16. Inputs under 300 px are upscaled to 300 px."""

    def __init__(self, spec: ModelSpec, num_classes: int) -> None:
        detector = models.detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=num_classes + 1)
        detector.anchor_generator.steps = None  # the anchors then follow the feature maps, at any image size
        super().__init__(spec, num_classes, detector)

    def get_pretrained_layers(self) -> nn.Module:
        """VGG's thirteen convolutions. SSD keeps the last three among its extra layers."""
        backbone = self.detector.backbone
        layers = [*backbone.features, *backbone.extra[0]]
        return nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Conv2d))

    def load_backbone(self, weights: dict[str, Tensor], mean: list[float], std: list[float]) -> None:
        part = self.get_pretrained_layers()
        source_tensors = [tensor for name, tensor in weights.items() if name.startswith("features.")]
        part.load_state_dict(dict(zip(part.state_dict(), source_tensors, strict=True)))
        self._adapt_normalization(part.get_submodule("0"), mean, std)

    def forward(self, images: Tensor) -> BaselineOutput:
        heads, anchors, scale = self._run_heads(images)
        boxes = self.detector.box_coder.decode_single(heads["bbox_regression"].flatten(0, 1), torch.cat(anchors))
        return BaselineOutput(boxes.view(len(images), -1, 4) / scale, heads["cls_logits"].softmax(2)[..., 1:])

    def compute_losses(
        self, images: Tensor, targets: Targets, loss_weights: LossGains, output: Any = None
    ) -> LossTerms:
        heads, anchors, scale = self._run_heads(images)
        ground_truth = self._convert_targets(targets, scale)
        matched = []
        with torch.autocast(images.device.type, enabled=False):
            for target, image_anchors in zip(ground_truth, anchors, strict=True):
                no_matches = torch.full((len(image_anchors),), -1, device=image_anchors.device)
                overlaps = ops.box_iou(target["boxes"], image_anchors)
                matched.append(self.detector.proposal_matcher(overlaps) if len(overlaps) else no_matches)
            is_background = [image_anchors < 0 for image_anchors in matched]
            scaled_targets = targets._replace(boxes=targets.boxes * scale)
            heads["cls_logits"] = torch.stack(
                merge_into_background(heads["cls_logits"], anchors, is_background, scaled_targets)
            )
            terms = self.detector.compute_loss(ground_truth, heads, anchors, matched)
        return apply_loss_weights(loss_weights, {"box": terms["bbox_regression"], "cls": terms["classification"]}, {})

    def _run_heads(self, images: Tensor) -> tuple[dict[str, Tensor], list[Tensor], float]:
        scale = max(1.0, _SSD_MIN_SIDE / min(images.shape[2:]))
        if scale > 1:
            images = functional.interpolate(images, [round(side * scale) for side in images.shape[2:]], mode="bilinear")
        image_list = self._normalize_images(images)
        features = list(self.detector.backbone(image_list.tensors).values())
        heads = {name: value.float() for name, value in self.detector.head(features).items()}
        # The anchors take their dtype from the feature maps.
        return heads, self.detector.anchor_generator(image_list, [x[:, :1].float() for x in features]), scale


class FasterRcnn(_Baseline):
    """Faster R-CNN with ResNet-50 and a feature pyramid."""

    def __init__(self, spec: ModelSpec, num_classes: int) -> None:
        detector = models.detection.fasterrcnn_resnet50_fpn(
            weights=None, weights_backbone=None, num_classes=num_classes + 1, rpn_post_nms_top_n_test=_PROPOSAL_COUNT
        )
        # Under autocast these would pass half-precision values to the box arithmetic.
        for layer in (detector.backbone, detector.rpn.head, detector.roi_heads.box_predictor):
            layer.register_forward_hook(_cast_outputs_to_float32)
        super().__init__(spec, num_classes, detector)

    def get_pretrained_layers(self) -> nn.Module:
        return self.detector.backbone.body

    def load_backbone(self, weights: dict[str, Tensor], mean: list[float], std: list[float]) -> None:
        self.get_pretrained_layers().load_state_dict(weights)
        self._adapt_normalization(self.detector.backbone.body.conv1, mean, std)

    def forward(self, images: Tensor) -> BaselineOutput:
        image_list = self._normalize_images(images)
        heads = self.detector.roi_heads
        features = self.detector.backbone(image_list.tensors)
        with self._set_head_mode(training=False):
            proposals, _ = self.detector.rpn(image_list, features)
        pooled = heads.box_roi_pool(features, proposals, image_list.image_sizes)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        counts = [len(image_proposals) for image_proposals in proposals]
        all_boxes = heads.box_coder.decode(deltas, proposals)[:, 1:].split(counts)
        all_scores = logits.softmax(1)[:, 1:].split(counts)

        # Each class has its own box, so a candidate is a proposal and a class.
        boxes = logits.new_zeros(len(images), _CANDIDATE_COUNT, 4)
        scores = logits.new_zeros(len(images), _CANDIDATE_COUNT, self.num_classes)
        for image, (image_boxes, image_scores) in enumerate(zip(all_boxes, all_scores, strict=True)):
            top_scores, top_indices = image_scores.flatten().topk(min(_CANDIDATE_COUNT, image_scores.numel()))
            boxes[image, : len(top_scores)] = image_boxes.flatten(0, 1)[top_indices]
            scores[image, torch.arange(len(top_scores), device=top_scores.device), top_indices % self.num_classes] = (
                top_scores
            )
        return BaselineOutput(boxes, scores)

    def compute_losses(
        self, images: Tensor, targets: Targets, loss_weights: LossGains, output: Any = None
    ) -> LossTerms:
        image_list = self._normalize_images(images)
        ground_truth = self._convert_targets(targets)
        heads = self.detector.roi_heads
        features = self.detector.backbone(image_list.tensors)
        # It samples anchors and proposals at random. Seeding by step makes a resumed run reproducible.
        with (
            self._set_head_mode(training=True),
            self._exclude_ignored_anchors(targets),
            torch.random.fork_rng([images.device] if images.is_cuda else []),
        ):
            torch.manual_seed(round(float(targets.progress) * 2**31))
            proposals, rpn_losses = self.detector.rpn(image_list, features, ground_truth)
            proposals, _, labels, true_deltas = heads.select_training_samples(proposals, ground_truth)
        pooled = heads.box_roi_pool(features, proposals, image_list.image_sizes)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        by_image = logits.split([len(image_rows) for image_rows in proposals])
        logits = torch.cat(
            merge_into_background(by_image, proposals, [image_rows == 0 for image_rows in labels], targets)
        )
        class_loss, box_loss = fastrcnn_loss(logits, deltas, labels, true_deltas)
        if not any(len(target["boxes"]) for target in ground_truth):
            # Ignored regions may then cover every anchor, and a mean over no samples is NaN.
            rpn_losses = {name: loss.nan_to_num() for name, loss in rpn_losses.items()}
        box = rpn_losses["loss_rpn_box_reg"] + box_loss
        return apply_loss_weights(
            loss_weights, {"box": box, "cls": class_loss, "obj": rpn_losses["loss_objectness"]}, {}
        )

    @contextmanager
    def _exclude_ignored_anchors(self, targets: Targets) -> Iterator[None]:
        """Keep the RPN from sampling background anchors in ignored regions. torchvision has no hook for it."""
        rpn = self.detector.rpn
        assign_targets = rpn.assign_targets_to_anchors

        def assign_targets_outside_regions(anchors: list[Tensor], ground_truth: Any) -> tuple[list[Tensor], Any]:
            anchor_labels, matched_boxes = assign_targets(anchors, ground_truth)
            for index, labels in enumerate(anchor_labels):
                regions = targets.boxes[index], targets.labels[index]
                labels[mask_unknown_objectness(anchors[index], *regions, self.num_classes) & (labels == 0)] = (
                    _UNSAMPLED_LABEL
                )
            return anchor_labels, matched_boxes

        rpn.assign_targets_to_anchors = assign_targets_outside_regions
        try:
            yield
        finally:
            del rpn.assign_targets_to_anchors

    @contextmanager
    def _set_head_mode(self, training: bool) -> Iterator[None]:
        """Set the mode of the RPN and RoI heads, which selects losses or boxes as output. They have no batch norm."""
        parts = (self.detector.rpn, self.detector.roi_heads)
        try:
            for part in parts:
                part.train(training)
            yield
        finally:
            for part in parts:
                part.train(self.training)


def _cast_outputs_to_float32(layer: nn.Module, inputs: Any, output: Any) -> Any:
    if isinstance(output, dict):
        return {name: value.float() for name, value in output.items()}
    if isinstance(output, Tensor):
        return output.float()
    return [_cast_outputs_to_float32(layer, inputs, part) for part in output]


BASELINE_MODELS: dict[str, Callable[[ModelSpec, int], DetectionModel]] = {"ssd": Ssd, "faster-rcnn": FasterRcnn}
