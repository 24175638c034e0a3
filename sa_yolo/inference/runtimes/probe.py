"""A probe is a synthetic input with a sample of a model's output. It detects numerical differences between machines."""

from typing import Any, NamedTuple

import numpy as np

from sa_yolo.inference.runtimes import Runtime

PROBE_KEY = "probe"  # in the metadata's `export` entry

_BLOCK_COUNT = 8  # along each side of the input
_SAMPLED_ANCHOR_COUNT = 64
_MIN_SCORE = 1e-6  # runtimes approximate the sigmoid, and disagree below this


class ProbeDifference(NamedTuple):
    """The errors against a recorded probe, averaged over the sampled anchor points."""

    boxes: float  # the largest coordinate error, as a fraction of the box's longer side
    logits: float  # the absolute error of the highest class logit
    masks: float = 0.0  # the absolute error of a mask logit, as a fraction of the mean magnitude, or of 1 if more

    def is_within(self, tolerance: "ProbeDifference") -> bool:
        return all(error <= limit for error, limit in zip(self, tolerance, strict=True))


# These allow for bfloat16, which OpenVINO and PyTorch select on hardware that supports it.
PROBE_TOLERANCES = {"float32": ProbeDifference(0.02, 0.15, 0.1), "int8": ProbeDifference(0.05, 0.4, 0.25)}


def record_probe(runtime: Runtime) -> dict[str, Any]:
    """Return a probe as about 3 kB of JSON-serializable lists. It contains no user data."""
    rng = np.random.default_rng(0)
    # Desaturated colors, because saturated ones would fall outside an INT8 model's calibration ranges.
    brightness = rng.integers(40, 190, (_BLOCK_COUNT, _BLOCK_COUNT, 1))
    tint = rng.integers(0, 24, (_BLOCK_COUNT, _BLOCK_COUNT, 3))
    blocks = (brightness + tint).tolist()
    return {"blocks": blocks} | {
        key: values.round(3).tolist() for key, values in _sample_outputs(runtime, blocks).items()
    }


def compare_with_probe(runtime: Runtime, probe: dict[str, Any]) -> ProbeDifference:
    """Return the difference between the output of `runtime` and the output recorded in `probe`."""
    outputs = _sample_outputs(runtime, probe["blocks"])
    recorded = np.array(probe["boxes"])
    longer_sides = (recorded[:, 2:] - recorded[:, :2]).max(axis=1).clip(min=1)
    box_errors = np.abs(outputs["boxes"] - recorded).max(axis=1) / longer_sides
    difference = ProbeDifference(float(box_errors.mean()), float(np.abs(outputs["logits"] - probe["logits"]).mean()))
    if "masks" not in probe:
        return difference
    mask_error = np.abs(outputs["masks"] - probe["masks"]).mean() / max(np.abs(probe["masks"]).mean(), 1)
    return difference._replace(masks=float(mask_error))


def _sample_outputs(runtime: Runtime, blocks: list[list[list[int]]]) -> dict[str, np.ndarray]:
    """Return boxes and logits at evenly spaced anchor points. Scores would all be near 0 for an empty scene."""
    side = runtime.metadata.image_size // len(blocks)
    input_image = np.array(blocks, np.uint8).repeat(side, axis=0).repeat(side, axis=1)
    boxes, scores, *mask_outputs = runtime(input_image[None])
    anchor_indices = np.linspace(0, boxes.shape[1] - 1, _SAMPLED_ANCHOR_COUNT).astype(int)
    top_scores = scores[0, anchor_indices].max(axis=1).astype(float).clip(_MIN_SCORE, 1 - _MIN_SCORE)
    outputs = {"boxes": boxes[0, anchor_indices].astype(float), "logits": np.log(top_scores / (1 - top_scores))}
    if mask_outputs:  # each anchor point's mask logit, in one of evenly spaced cells
        coefficients, prototypes = mask_outputs
        cells = prototypes.reshape(-1, prototypes.shape[-1])
        cell_indices = np.linspace(0, len(cells) - 1, _SAMPLED_ANCHOR_COUNT).astype(int)
        outputs["masks"] = (coefficients[0, anchor_indices] * cells[cell_indices]).sum(1, dtype=float)
    return outputs
