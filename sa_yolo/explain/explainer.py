"""Grad-CAM, SimAMWS's weights and feature maps, for any checkpoint."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.metadata import to_threshold_array
from sa_yolo.core.postprocessing import select_detections
from sa_yolo.drawing.boxes import draw_boxes
from sa_yolo.explain.heatmaps import apply_colormap, overlay_heatmap, resize_to_image
from sa_yolo.explain.hooks import capture_feature_maps, find_feature_layers, format_shapes
from sa_yolo.inference.predictor import Predictor, PreparedImage
from sa_yolo.inference.runtimes import is_export
from sa_yolo.io.images import decode_image, read_header
from sa_yolo.models.checkpoint import read_checkpoint
from sa_yolo.system import hardware
from sa_yolo.system.device_description import format_device_line
from sa_yolo_kernels import Backend, SimAMWS

ImageSource = str | os.PathLike[str] | np.ndarray  # a file, or uint8 RGB
Method = Literal["elementwise", "pooled"]
OUTPUT_SIDE = 1280
_PANEL_SIDE = 640
_TILE_BATCH_SIZE = 4


@dataclass(frozen=True, eq=False)
class Explanation:
    """A heatmap of the evidence for some detections in an image."""

    heat: np.ndarray  # from 0 to 1, over the image at the model's image size; all 0 if the layers add nothing
    targets: Instances  # what it explains, in the image's pixels
    is_guess: bool  # nothing reached the threshold, so the target is the best candidate below it
    class_names: list[str] = field(repr=False)
    photo: ImageSource = field(repr=False)  # or the tile of it that is explained

    def draw(self, long_side: int = OUTPUT_SIDE) -> Image.Image:
        """Draw the heatmap over the image, with the boxes that it explains."""
        letterbox, pixels = _load_scaled_image(self.photo, long_side)
        boxes = self.targets.boxes * letterbox.scale_factors
        names = self.class_names
        if self.is_guess:
            names = [f"below the threshold: {name}" for name in names]
        return draw_boxes(overlay_heatmap(pixels, self.heat), boxes, self.targets.labels, names, self.targets.scores)


class _ForwardResult(NamedTuple):
    letterbox: Letterbox
    output: Any
    feature_maps: dict[str, list[Tensor]]


class _TargetSelector(NamedTuple):
    thresholds: np.ndarray
    class_names: list[str]
    class_name: str | None

    def select_targets(self, detect: Callable[[np.ndarray], Instances], box: int | None) -> tuple[Instances, bool]:
        """Return the targets, and whether they are below the threshold. `detect` takes per-class thresholds."""
        is_requested = np.array([self.class_name in (None, name) for name in self.class_names])
        targets = detect(np.where(is_requested, self.thresholds, np.inf))
        if not len(targets):
            candidates = detect(np.where(is_requested, 0, np.inf))
            return candidates.select(np.arange(len(candidates))[:1]), True
        if box is None:
            return targets, False
        if box > len(targets):
            raise UserError(f"There is no box {box}: {len(targets)} were found.")
        return targets.select(np.array([box - 1])), False


class Explainer:
    """Explains a checkpoint's detections.

    It runs in float32, so a score can differ in its second decimal from prediction's in bfloat16.

    Args:
        checkpoint: A run's best.ckpt or last.ckpt. An export has no gradients, and cannot be explained.
        device: Such as cpu or cuda:0. `auto` takes a GPU if there is one.
        backend: The implementation of SimAMWS.

    Example:
        >>> explanation = Explainer("best.ckpt").explain("a.jpg", class_name="broken")  # doctest: +SKIP
        >>> explanation.draw().save("why.png")  # doctest: +SKIP
    """

    def __init__(self, checkpoint: str | os.PathLike[str], device: str = "auto", backend: Backend = "auto") -> None:
        path = Path(checkpoint).expanduser()
        if is_export(path):
            raise UserError(f"{path} is an export, which has no gradients. Give the checkpoint that it came from.")
        stored = read_checkpoint(path)
        self.card = stored.metadata
        self.device = hardware.resolve_device(device)
        self.network = stored.load_model(backend).requires_grad_(False).to(self.device)
        self._layers = find_feature_layers(self.network)

    @property
    def device_line(self) -> str:
        """A one-line description of the device, the precision and SimAMWS's backend."""
        return format_device_line(self.network, self.device, torch.float32)

    def layers(self) -> dict[str, str]:
        """Return the layers that output feature maps, with their shapes for a square image."""
        blank = np.zeros((self.card.image_size, self.card.image_size, 3), np.uint8)
        with torch.no_grad():
            maps = self._run_forward(blank, self._layers).feature_maps
        return {name: format_shapes(layer_maps) for name, layer_maps in maps.items() if layer_maps}

    def explain(
        self,
        photo: ImageSource,
        layers: Sequence[str] = (),
        class_name: str | None = None,
        box: int | None = None,
        conf: float | None = None,
        method: Method = "elementwise",
    ) -> Explanation:
        """Compute a Grad-CAM heatmap for an image's detections.

        A model that was trained on tiles is explained on the tile around the best or the selected box.

        Args:
            photo: A file, or an array of uint8 RGB pixels.
            layers: Names from `layers()`, whose heatmaps are summed. By default, those that feed the head.
            class_name: Explains only this class's detections.
            box: Explains only the detection of this rank, counted from 1.
            conf: The confidence threshold, instead of the model's thresholds.
            method: `elementwise` weights each location by its own gradient. `pooled` is the original Grad-CAM, with
                each channel's mean gradient, which also highlights regions unrelated to the detections.
        """
        self.check(layers, class_name, box, conf)
        thresholds = to_threshold_array(self.card.get_class_thresholds(uses_tta=False))
        if conf is not None:
            thresholds = np.full(len(thresholds), conf)
        selector = _TargetSelector(thresholds, self.card.class_names, class_name)
        centre_box = None
        if self.card.tile_size:
            photo, centre_box = self._crop_tile(photo, self.card.tile_size, selector, box)

        with torch.enable_grad():
            hooked_layers = {name: self._layers[name] for name in layers or self.network.list_head_inputs()}
            letterbox, output, captured = self._run_forward(photo, hooked_layers)
            for name, layer_maps in captured.items():
                if not layer_maps:
                    raise UserError(f"The layer {name} gives no map of the image. --list-layers shows those that do.")
            maps = [feature_map for layer_maps in captured.values() for feature_map in layer_maps]

            detect = partial(select_detections, letterbox, *_get_candidates(output))
            if centre_box is None:
                targets, is_guess = selector.select_targets(detect, box)
            else:
                targets, is_guess = selector.select_targets(detect, None)
                if box is not None:  # its rank was among the whole image's detections, and not the tile's
                    targets = _find_best_match(centre_box, detect, len(thresholds))
            gradients = torch.autograd.grad(
                _sum_target_logits(output, targets, letterbox), maps, materialize_grads=True
            )

        heat = np.zeros(letterbox.scaled_size[::-1], np.float32)
        for values, gradient in zip(maps, gradients, strict=True):
            weights = gradient.mean((2, 3), keepdim=True) if method == "pooled" else gradient
            contribution = (weights * values.detach()).sum(1)[0].relu()
            heat += resize_to_image(contribution.cpu().numpy(), letterbox)
        return Explanation(heat / max(heat.max(), 1e-30), targets, is_guess, self.card.class_names, photo)

    @torch.no_grad()
    def _crop_tile(
        self, image: ImageSource, tile_size: int, selector: _TargetSelector, box: int | None
    ) -> tuple[np.ndarray, Instances]:
        """Return the tile's pixels, and the box that it is centred on, in the tile's coordinates."""
        pixels = image if isinstance(image, np.ndarray) else decode_image(image)
        height, width = pixels.shape[:2]
        full_view = PreparedImage(self.card.create_letterbox(width, height), pixels)

        def run_network(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            output = self.network(torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2) / 255)
            return output.boxes.cpu().numpy(), output.scores.cpu().numpy()

        def detect(thresholds: np.ndarray) -> Instances:
            predictor = Predictor.from_metadata(
                run_network, self.card, _TILE_BATCH_SIZE, thresholds, tile_size=tile_size, uses_tta=False
            )
            return predictor([full_view])[0]

        selected, _ = selector.select_targets(detect, box or 1)
        corners = selected.boxes.reshape(-1, 2) if len(selected) else np.zeros((2, 2))
        side = max(tile_size, int(np.ptp(corners, axis=0).max()))
        limits = np.array([width, height])
        extent = np.minimum(limits, side)
        left, top = (corners.mean(0) - extent / 2).clip(0, limits - extent).astype(int)
        translated = replace(selected, boxes=selected.boxes - np.array([left, top, left, top], np.float32))
        return pixels[top : top + extent[1], left : left + extent[0]].copy(), translated

    def check(self, layers: Sequence[str], class_name: str | None, box: int | None, conf: float | None) -> None:
        """Validate the arguments of `explain`, before any image is read."""
        for name in layers:
            if name not in self._layers:
                suggestion = "".join(f" Is it {match}?" for match in difflib.get_close_matches(name, self._layers, 1))
                raise UserError(f"The model has no layer {name!r}.{suggestion} --list-layers shows them all.")
        if class_name is not None and class_name not in self.card.class_names:
            raise UserError(f"The model has no class {class_name!r}. Choose from {', '.join(self.card.class_names)}.")
        if (box is not None and box < 1) or not 0 <= (conf or 0) <= 1:
            raise UserError(f"box must be >= 1 and conf from 0 to 1, got box={box} and conf={conf}.")

    @torch.no_grad()
    def attention_maps(self, photo: ImageSource, long_side: int = _PANEL_SIDE) -> list[tuple[str, Image.Image]]:
        """Render each SimAMWS module's weights, averaged over channels."""
        modules: dict[str, nn.Module] = {
            name: layer for name, layer in self._layers.items() if isinstance(layer, SimAMWS)
        }
        if not modules:
            return []
        with capture_feature_maps(modules, inputs=True) as inputs:
            letterbox, _, results = self._run_forward(photo, modules)
        weights = {name: (results[name][0] / inputs[name][0]).nanmean(1).nan_to_num(0.5) for name in modules}
        return [_render_panel(f"{name}: weights", values, letterbox, long_side) for name, values in weights.items()]

    @torch.no_grad()
    def feature_maps(self, photo: ImageSource, long_side: int = _PANEL_SIDE) -> list[tuple[str, Image.Image]]:
        """Render the finest feature map before and after S-ASFF, and after DAM or EDAM, as the RMS over channels."""
        spec = self.network.spec
        modules = {}
        if spec.asff:
            modules["S-ASFF"] = self._layers["neck.refine.fusion"]
        if spec.deformable != "none":
            modules[spec.deformable.upper()] = self._layers["neck.refine.deformable"]
        if not modules:
            return []
        with capture_feature_maps(modules, inputs=True) as inputs:
            letterbox, _, results = self._run_forward(photo, modules)
        first = next(iter(modules))
        maps = {f"Before {first}": inputs[first][0]}
        maps |= {f"After {title}": results[title][0] for title in modules}
        return [
            _render_panel(f"{title}:", x.square().mean(1).sqrt(), letterbox, long_side) for title, x in maps.items()
        ]

    def _run_forward(self, image: ImageSource, layers: dict[str, nn.Module]) -> _ForwardResult:
        letterbox, pixels = _load_scaled_image(image, self.card.image_size)
        letterbox = letterbox._replace(padding=self.card.padding)
        images = torch.from_numpy(letterbox.create_input(pixels)).to(self.device).permute(2, 0, 1)[None] / 255
        with capture_feature_maps(layers) as maps:
            return _ForwardResult(letterbox, self.network(images.requires_grad_(torch.is_grad_enabled())), maps)


def _get_candidates(output: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and scores of a forward pass over one image."""
    return output.boxes[0].detach().cpu().numpy(), output.scores[0].detach().cpu().numpy()


def _find_best_match(reference: Instances, detect: Callable[[np.ndarray], Instances], class_count: int) -> Instances:
    """Return the detection of the same class that best matches `reference`, with no confidence threshold."""
    candidates = detect(np.where(np.arange(class_count) == reference.labels[0], 0, np.inf))
    similarity = compute_pairwise_iou(reference.boxes, candidates.boxes) * candidates.scores
    return candidates.select(similarity.argmax(1))


def _sum_target_logits(output: Any, targets: Instances, letterbox: Letterbox) -> Tensor:
    """Return the sum of the targets' logits. The gradient of a saturated score would vanish."""
    boxes, scores = _get_candidates(output)
    boxes = letterbox.map_to_original(boxes)
    candidate_indices = []
    for corners, label, score in zip(targets.boxes, targets.labels, targets.scores, strict=True):
        distances = np.abs(boxes - corners).sum(1) + np.abs(scores[:, label] - score)
        candidate_indices.append(int(distances.argmin()))
    target_scores = output.scores[0, candidate_indices, targets.labels.tolist()]
    return target_scores.clamp(1e-30).mul(1 - 1e-6).logit().sum()


def _load_scaled_image(image: ImageSource, long_side: int) -> tuple[Letterbox, np.ndarray]:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError(f"An image array is (height, width, 3) uint8 RGB, not {image.dtype} {image.shape}.")
        letterbox = Letterbox(image.shape[1], image.shape[0], long_side)
        return letterbox, letterbox.resize(image)
    letterbox = Letterbox(*read_header(image)[:2], long_side)
    return letterbox, letterbox.resize(decode_image(image, long_side))


def _render_panel(title: str, values: Tensor, letterbox: Letterbox, long_side: int) -> tuple[str, Image.Image]:
    """Render `values` with a colour map over their range, and return a caption that states that range."""
    resized = resize_to_image(values[0].cpu().numpy(), letterbox, smooth=False)
    low, high = float(resized.min()), float(resized.max())
    pixels = apply_colormap((resized - low) / max(high - low, 1e-12), letterbox._replace(size=long_side).scaled_size)
    return f"{title} {low:.2f} (dark) to {high:.2f}", Image.fromarray(pixels)
