"""The model specification. Each architecture name is a preset of its fields. This module needs no torch."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from sa_yolo.config.registry import BOX_LOSS_REGISTRY, REGISTRIES
from sa_yolo.core.errors import UserError

DEFAULT_ARCH = "sa-yolo11s"
YOLO_SCALES = {
    "yolo11": ("n", "s", "m", "l", "x"),
    "yolov8": ("n", "s", "m", "l", "x"),
    "yolov5": ("n", "s", "m", "l", "x"),
    "yolov7": ("",),
}
ANCHOR_BASED_FAMILIES = ("yolov5", "yolov7")
BASELINE_FAMILIES = ("ssd", "faster-rcnn")
PLACEMENTS = ("p2", "p3", "p4", "p5", "backbone_p2", "backbone_p3", "backbone_p4", "backbone_p5")
NATIVE_BACKBONE = "own"
# The ablation steps of the insulator paper.
SUFFIXES: dict[str, dict[str, Any]] = {
    "": {},
    "-p2": {"p2": True},
    "-p2-asff": {"p2": True, "asff": True},
    "-p2-asff-dam": {"p2": True, "asff": True, "deformable": "dam"},
    "-p2-asff-edam": {"p2": True, "asff": True, "deformable": "edam"},
}


@dataclass(frozen=True)
class ModelSpec:
    """The settings that determine a model's layers and its box loss.

    Args:
        family: yolo11, yolov8, yolov5, yolov7, ssd or faster-rcnn.
        scale: The size within the family: n, s, m, l or x. It is empty for a family of one size.
        attention: none, simamws, spatial, eca, coordinate, non-local, or a name from `register_attention`.
        placement: The feature maps that attention is applied to: the neck's p2 to p5, and backbone_p2 to backbone_p5.
        grid: SimAMWS splits a feature map into grid x grid slices. A grid of 1 is plain SimAM.
        lam: SimAMWS's lambda, which is added to each slice's variance.
        box_loss: giou, diou, ciou, eiou, siou, wiou, uiou, uciou (U-IoU with CIoU), or a `register_box_loss` name.
        p2: Adds a level of stride 4, and its head.
        asff: Adds S-ASFF at the finest level.
        deformable: none, dam or edam, at the finest level.
        phi: The shift of EDAM's gate.
        sampling: How DAM and EDAM sample: nearest or bilinear.
        backbone: `own` for the family's backbone, or a timm architecture, such as convnext_atto.
        masks: Adds the instance mask head, to YOLO11 or YOLOv8. As a setting, `auto` does if the labels have polygons.

    Example:
        >>> ModelSpec.named("sa-yolo11n").changed(grid=4).name
        'sa-yolo11n (grid 4)'
    """

    family: str = "yolo11"
    scale: str = "s"
    attention: str = "none"
    placement: tuple[str, ...] = ("p3", "p4", "p5")
    grid: int = 3
    lam: float = 1e-4
    box_loss: str = "ciou"
    p2: bool = False
    asff: bool = False
    deformable: str = "none"
    phi: float = 1.5
    sampling: str = "nearest"
    backbone: str = NATIVE_BACKBONE
    masks: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "placement", tuple(sorted(set(self.placement))))
        _require_choice("family", self.family, [*YOLO_SCALES, *BASELINE_FAMILIES])
        if self.masks and not self.supports_masks:
            raise UserError(f"model.masks=true requires YOLO11 or YOLOv8, got {self.family}. Change --model.arch.")
        if self.is_yolo:
            self._check_yolo()
        else:
            self._check_baseline()

    @classmethod
    def named(cls, arch: str) -> "ModelSpec":
        """Return the preset `arch`, such as sa-yolo11s or yolov5n-p2."""
        if arch not in PRESETS:
            raise UserError(f"Unknown architecture {arch!r}. {ARCHITECTURE_HELP}")
        return PRESETS[arch]

    def changed(self, **changes: Any) -> "ModelSpec":
        """Return a copy with each of `changes` that is not None."""
        return replace(self, **{field: value for field, value in changes.items() if value is not None})

    @property
    def is_yolo(self) -> bool:
        return self.family in YOLO_SCALES

    @property
    def supports_masks(self) -> bool:
        return self.is_yolo and self.family not in ANCHOR_BASED_FAMILIES

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether no shape in the model or its loss is data-dependent, as a CUDA graph requires.

        YOLOv7's SimOTA has such shapes, and so has a custom box loss, which receives only the matched pairs.
        """
        return self.is_yolo and self.family != "yolov7" and self.box_loss in BOX_LOSS_REGISTRY.builtin_names

    def find_subprocess_obstacle(self) -> str | None:
        """Return why the GPU self-test's subprocess cannot build this spec, or None if it can."""
        for setting, registry in REGISTRIES.items():
            if (name := getattr(self, setting)) in registry.registered:
                return (
                    f"the self-test runs in a subprocess, which cannot see register_{setting}({name!r}); "
                    f"use the entry point group {registry.entry_point_group} instead"
                )
        return None

    @property
    def name(self) -> str:
        """The nearest preset's name, followed by the fields that differ from that preset."""
        differences = {
            arch: self._list_differences(preset)
            for arch, preset in PRESETS.items()
            if (preset.family, preset.scale) == (self.family, self.scale)
        }
        nearest = min(differences, key=lambda arch: len(differences[arch]))
        if not differences[nearest]:
            return nearest
        return f"{nearest} ({', '.join(differences[nearest])})"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as plain values, for the model's metadata."""
        return asdict(self) | {"placement": list(self.placement)}

    def _list_differences(self, other: "ModelSpec") -> list[str]:
        other_fields = other.as_dict()
        differences = {key: value for key, value in self.as_dict().items() if value != other_fields[key]}
        return [key if key == "masks" else f"{key} {value}" for key, value in differences.items()]

    def _check_yolo(self) -> None:
        _require_choice("scale", self.scale, YOLO_SCALES[self.family])
        for setting, registry in REGISTRIES.items():
            registry.require_name(getattr(self, setting))
        _require_choice("deformable", self.deformable, ("none", "dam", "edam"))
        _require_choice("sampling", self.sampling, ("nearest", "bilinear"))
        valid_placements = [placement for placement in PLACEMENTS if self.p2 or placement != "p2"]
        for placement in self.placement:
            _require_choice("placement", placement, valid_placements)
        if self.grid < 1 or not (self.lam > 0 and self.phi > 0):
            raise UserError(
                f"model.grid must be >= 1, and model.lam and model.phi > 0, got {self.grid}, {self.lam} and {self.phi}."
            )
        # timm would fetch a name such as hf-hub:owner/model, and opening a checkpoint must not use the network.
        if not re.fullmatch(r"\w+", self.backbone):
            raise UserError(
                f"model.backbone cannot be {self.backbone!r}. Use `own` or a timm architecture, such as "
                "convnext_atto. Pass a name with a tag, or a directory of weights, to --model.pretrained."
            )

    def _check_baseline(self) -> None:
        for field in fields(self):
            if field.name not in ("family", "scale") and getattr(self, field.name) != field.default:
                raise UserError(
                    f"model.{field.name} is for the YOLO families. {self.family} is torchvision's, unchanged."
                )


def _require_choice(field: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"model.{field} cannot be {value!r}. Choose from {', '.join(choices)}.")


def _add_simamws_and_uiou(base_spec: ModelSpec) -> ModelSpec:
    placement = (*base_spec.placement, "p2") if base_spec.p2 else base_spec.placement
    # An anchor's box can miss its target altogether, and plain IoU then has no gradient.
    box_loss = "uciou" if base_spec.family in ANCHOR_BASED_FAMILIES else "uiou"
    return base_spec.changed(attention="simamws", placement=placement, box_loss=box_loss)


def _build_presets() -> dict[str, ModelSpec]:
    presets = {}
    for family, scales in YOLO_SCALES.items():
        for scale in scales:
            for suffix, overrides in SUFFIXES.items():
                name = f"{family}{scale}{suffix}"
                presets[name] = ModelSpec(family, scale, **overrides)
                presets[f"sa-{name}"] = _add_simamws_and_uiou(presets[name])
    for family in BASELINE_FAMILIES:
        presets[family] = ModelSpec(family, "")
    return presets


def _format_name_pattern(family: str) -> str:
    scales = YOLO_SCALES[family]
    return f"{family}{{{','.join(scales)}}}" if len(scales) > 1 else family


PRESETS = _build_presets()
ARCHITECTURE_HELP = (
    f"The names are {', '.join([*map(_format_name_pattern, YOLO_SCALES), *BASELINE_FAMILIES])}. "
    f"A YOLO may have sa- in front, as in {DEFAULT_ARCH}, and end in {', '.join(filter(None, SUFFIXES))}."
)
