"""Assemble a YOLO model from its family's components and its spec."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from sa_yolo.config.model_spec import ModelSpec
from sa_yolo.config.settings import LossGains
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import MAX_STRIDE
from sa_yolo.losses.anchor_free import compute_anchor_free_loss
from sa_yolo.losses.custom import resolve_box_loss
from sa_yolo.losses.outputs import AnchorFreeOutput, AnchorOutput
from sa_yolo.losses.terms import LossTerms, Targets
from sa_yolo.models.architecture_check import record_layer_signatures
from sa_yolo.models.backbones.adapted import build_backbone
from sa_yolo.models.backbones.timm_models import TimmFeatures
from sa_yolo.models.detection_model import DetectionModel
from sa_yolo.models.families.base import YoloFamily
from sa_yolo.models.heads.anchor_based import AnchorHead
from sa_yolo.models.heads.anchor_free import AnchorFreeHead
from sa_yolo.models.heads.anchors import compute_anchor_recall, refit_anchors
from sa_yolo.models.heads.masks import MaskHead
from sa_yolo.models.layers.blocks import ConvUnit
from sa_yolo.models.necks.path_aggregation import PathAggregationNeck
from sa_yolo_kernels import Backend


class Yolo(DetectionModel):
    """A backbone, a neck, a head and the head's loss. Input sides must be multiples of 32."""

    adamw_learning_rate = 0.002
    padding = "tight"

    def __init__(self, spec: ModelSpec, num_classes: int, backend: Backend, family: YoloFamily) -> None:
        super().__init__(spec, num_classes)
        self.backbone = build_backbone(family, spec, backend)
        self.neck = PathAggregationNeck(family, self.backbone.level_channels, spec, backend)
        self.head = family.build_head(self.neck.level_channels, num_classes)
        self.mask_head = None
        if spec.masks:
            assert isinstance(self.head, AnchorFreeHead)
            detail_channels = self.backbone.level_channels[2]
            self.mask_head = MaskHead(self.neck.level_channels, detail_channels, self.head.box_channels)
        self.head_loss = family.build_loss()
        self.box_loss = resolve_box_loss(spec.box_loss)
        self.layer_signatures = record_layer_signatures(self)

    def forward(self, images: Tensor) -> AnchorFreeOutput | AnchorOutput:
        if images.shape[2] % MAX_STRIDE or images.shape[3] % MAX_STRIDE:
            raise UserError(f"Image sides must be multiples of {MAX_STRIDE}, got {tuple(images.shape[2:])}.")
        return self.run_neck_and_heads(self.backbone(images))

    def run_neck_and_heads(self, backbone_maps: dict[int, Tensor]) -> AnchorFreeOutput | AnchorOutput:
        neck_maps = self.neck(backbone_maps)
        if self.mask_head is None:
            return self.head(neck_maps)
        head = cast(AnchorFreeHead, self.head)
        box_features = head.compute_box_features(neck_maps)
        coefficients, prototypes = self.mask_head(neck_maps, backbone_maps[2], box_features)
        return head.decode_features(neck_maps, box_features)._replace(coefficients=coefficients, prototypes=prototypes)

    def compute_losses(
        self, images: Tensor, targets: Targets, loss_weights: LossGains, output: Any = None
    ) -> LossTerms:
        if output is None:
            output = self(images)
        with torch.autocast(images.device.type, enabled=False):
            return self.head_loss(output, targets, self.box_loss, loss_weights)

    def list_head_inputs(self) -> list[str]:
        return [f"neck.attention.{level}" for level in self.neck.attention]

    def get_pretrained_layers(self) -> TimmFeatures | None:
        return getattr(self.backbone, "pretrained", None)

    def load_backbone(self, weights: dict[str, Tensor], mean: list[float], std: list[float]) -> None:
        features = self.get_pretrained_layers()
        assert features is not None, "the spec names no timm backbone"
        features.load_weights(weights, mean, std)

    def enable_small_box_mode(self) -> None:
        if isinstance(self.head, AnchorFreeHead):
            self.head.initialize_small_boxes()
            self.head_loss = partial(compute_anchor_free_loss, is_small_box_mode=True)

    def fit_anchors(self, box_sizes: Tensor) -> str | None:
        if not isinstance(self.head, AnchorHead):
            return None
        anchors = refit_anchors(box_sizes, self.head.anchors)
        if anchors is None:
            return None
        recall_before = compute_anchor_recall(box_sizes, self.head.anchors)
        recall_after = compute_anchor_recall(box_sizes, anchors)
        self.head.anchors.copy_(anchors)
        return (
            f"The anchors matched {recall_before:.1%} of the training boxes. "
            f"They were refitted, and match {recall_after:.1%}."
        )

    def cast_weights(self, dtype: torch.dtype) -> bool:
        """Cast all layers except the heads' output layers."""
        self.backbone.to(dtype)
        self.neck.to(dtype)
        for module in self.modules():
            if isinstance(module, ConvUnit):
                module.to(dtype)
        return True
