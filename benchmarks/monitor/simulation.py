"""A synthetic fixed camera: stains, light, shadows, passers-by, shake and noise on a given background."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import cv2
import numpy as np

from sa_yolo.core.boxes import compute_pairwise_ioa
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import compute_polygon_bounds, create_polygon_column, fill_polygons
from sa_yolo.monitor.sources.captures import CapturedImage
from sa_yolo.monitor.tracking.frames import decode_jpeg, encode_jpeg

START_TIME = datetime(2026, 3, 1, tzinfo=UTC)
_INFRARED_WEIGHTS = np.float32([[0.55, 0.75, -0.3]] * 3)  # vegetation is bright, and the sky is dark


@dataclass(frozen=True, eq=False)
class Stain:
    """A polygon that darkens the background, or that shows the pixels of `source`.

    Args:
        ring: (points, 2), at an area factor of 1.
        transmittance: The RGB factors of a synthetic stain.
        source: An image of the background's size with a real stain at `ring`.
    """

    ring: np.ndarray
    transmittance: Sequence[float] = (0.45, 0.4, 0.3)
    source: np.ndarray | None = None
    area_factor: float = 1.0

    @classmethod
    def from_ellipse(cls, centre: Sequence[float], radius: float, generator: np.random.Generator) -> "Stain":
        angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
        radii = radius * (1 + sum(0.1 * np.sin(order * angles + generator.uniform(0, 7)) for order in (2, 3, 5)))
        ring = centre + np.column_stack([np.cos(angles), np.sin(angles) * generator.uniform(0.6, 1)]) * radii[:, None]
        return cls(ring.astype(np.float32), generator.uniform(0.3, 0.7) * np.array([1, 0.92, 0.75]))

    @property
    def transform(self) -> np.ndarray:
        return cv2.getRotationMatrix2D(self.ring.mean(axis=0).tolist(), 0, self.area_factor**0.5)

    @property
    def scaled_ring(self) -> np.ndarray:
        return cv2.transform(self.ring[None], self.transform)[0]

    def scale_area(self, factor: float) -> "Stain":
        return replace(self, area_factor=self.area_factor * factor)

    def draw(self, pixels: np.ndarray) -> np.ndarray:
        size = pixels.shape[1::-1]
        alpha = cv2.GaussianBlur(fill_polygons([self.scaled_ring], *size).astype(np.float32), (0, 0), 1)
        if self.source is None:
            layer = cv2.transform(pixels, np.diag(self.transmittance))
        else:
            layer = cv2.warpAffine(self.source, self.transform, size)
        return cv2.blendLinear(layer, pixels, alpha, 1 - alpha)


class Conditions(NamedTuple):
    """The disturbances. The defaults are those of the replays.

    Args:
        light_step: The standard deviation of the logarithm of the gain, from one image to the next.
        noise: The standard deviation in gray levels.
        shake: That of the shift, as a fraction of the width. The rotation is proportional.
        passer_rate: The probability that a passer-by enters, for one or two images.
        shadow_rate: The same for a shadow.
    """

    light_step: float = 0.08
    noise: float = 4.0
    shake: float = 0.005
    passer_rate: float = 0.1
    shadow_rate: float = 0.1


class Rendering(NamedTuple):
    """An image and its ground truth.

    Args:
        rings: Each stain's polygon in the image.
        hidden_fractions: The fraction of each one's box behind a passer-by.
        distractors: (n, 4): the boxes of shadows and passers-by.
    """

    pixels: np.ndarray
    rings: list[np.ndarray]
    hidden_fractions: np.ndarray
    distractors: np.ndarray


class _Transient(NamedTuple):
    box: np.ndarray
    colour: list[float] | None  # None for a shadow
    end_index: int


class SimulatedCamera:
    def __init__(self, background: np.ndarray, seed: int, conditions: Conditions | None = None) -> None:
        self.background = background
        self.conditions = conditions or Conditions()
        self.is_infrared = False
        self._generator = np.random.default_rng(seed)
        self._light = np.zeros(5)  # the logarithms of the gain, two colour casts and two gradients
        self._transients: list[_Transient] = []
        self._index = 0
        self._composite: tuple[object, np.ndarray] = (None, background)

    def render_image(self, stains: Sequence[Stain] = (), obstacle: Sequence[int] | None = None) -> Rendering:
        """Return the next image, after JPEG compression. `obstacle` is the box of a further occluder."""
        key = (id(self.background), *stains)
        if self._composite[0] != key:
            pixels = self.background
            for stain in stains:
                pixels = stain.draw(pixels)
            self._composite = key, pixels
        pixels = self._composite[1].copy()
        self._update_transients()
        transients = [*self._transients, *([_Transient(np.array(obstacle), [60, 90, 150], 0)] if obstacle else [])]
        for transient in transients:
            _draw_transient(pixels, transient)

        size = pixels.shape[1::-1]
        x_shift, y_shift, angle = self._generator.normal(0, self.conditions.shake, 3)
        motion = cv2.getRotationMatrix2D(np.divide(size, 2).tolist(), 40 * angle, 1)
        motion[:, 2] += np.array([x_shift, y_shift]) * size[0]
        pixels = cv2.warpAffine(self._apply_light(pixels), motion, size, borderMode=cv2.BORDER_REFLECT)
        cv2.setRNGSeed(int(self._generator.integers(2**31)))
        noise = cv2.randn(np.zeros(size[::-1], np.int16), 0, self.conditions.noise)
        pixels = decode_jpeg(encode_jpeg(cv2.add(pixels, cv2.merge([noise] * 3), dtype=cv2.CV_8U)))

        rings = [cv2.transform(stain.scaled_ring[None], motion)[0] for stain in stains]
        boxes = np.reshape([compute_polygon_bounds([ring]) for ring in rings], (-1, 4))
        opaque_boxes = np.reshape([transient.box for transient in transients if transient.colour], (-1, 4))
        hidden_fractions = compute_pairwise_ioa(boxes, opaque_boxes).max(axis=1, initial=0)
        return Rendering(pixels, rings, hidden_fractions, np.reshape([item.box for item in self._transients], (-1, 4)))

    def _update_transients(self) -> None:
        generator, size = self._generator, np.array(self.background.shape[1::-1])
        self._index += 1
        self._transients = [transient for transient in self._transients if transient.end_index > self._index]
        for rate, is_opaque in ((self.conditions.shadow_rate, False), (self.conditions.passer_rate, True)):
            if generator.random() < rate:
                half_size = size * (
                    generator.uniform((0.04, 0.15), (0.1, 0.35)) if is_opaque else generator.uniform(0.05, 0.2, 2)
                )
                centre = generator.uniform(0, size)
                box = np.concatenate([centre - half_size, centre + half_size]).clip(0, np.tile(size, 2))
                colour = generator.uniform(20, 160, 3).tolist() if is_opaque else None
                self._transients.append(_Transient(box, colour, self._index + int(generator.integers(1, 3))))

    def _apply_light(self, pixels: np.ndarray) -> np.ndarray:
        steps = self._generator.normal(0, self.conditions.light_step, 5) * (1, 0.25, 0.25, 0.4, 0.4)
        self._light = 0.95 * self._light + steps
        gain, red, blue, x_slope, y_slope = self._light
        matrix = np.diag(np.exp(gain - 0.15 + np.array([red, 0, blue])))
        x, y = np.meshgrid(np.linspace(-1, 1, 9), np.linspace(-1, 1, 9))
        field = np.exp(x_slope * x + y_slope * y)
        if self.is_infrared:  # lit from the camera
            matrix, field = _INFRARED_WEIGHTS, 0.9 * np.exp(-0.7 * (x**2 + y**2))
        field = cv2.resize(cv2.merge([field.astype(np.float32)] * 3), pixels.shape[1::-1])
        return cv2.multiply(cv2.transform(pixels, matrix), field, dtype=cv2.CV_8U)


class DetectorErrors(NamedTuple):
    """The errors of a simulated detector.

    Args:
        miss_rate: Per visible stain.
        jitter: The standard deviation of each edge, as a fraction of the box's side.
        false_positive_rate: Per image, at a random location.
        distractor_rate: The probability of detecting a shadow or a passer-by.
    """

    miss_rate: float = 0.08
    jitter: float = 0.03
    false_positive_rate: float = 0.1
    distractor_rate: float = 0.4


def simulate_detections(
    rendering: Rendering, errors: DetectorErrors, generator: np.random.Generator, has_masks: bool = False
) -> Instances:
    """Return noisy detections of class 0. A stain that is more than 40% hidden is missed."""
    is_detected = (generator.random(len(rendering.rings)) >= errors.miss_rate) & (rendering.hidden_fractions < 0.4)
    rings = [ring for ring, is_kept in zip(rendering.rings, is_detected, strict=True) if is_kept]
    false_boxes = list(rendering.distractors[generator.random(len(rendering.distractors)) < errors.distractor_rate])
    if generator.random() < errors.false_positive_rate:
        size = np.array(rendering.pixels.shape[1::-1])
        corner = generator.uniform(0, 0.85 * size)
        false_boxes.append(np.concatenate([corner, corner + size * generator.uniform(0.04, 0.15, 2)]))
    rings += [box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2) for box in false_boxes]
    for index, ring in enumerate(rings):
        start, end = ring.min(axis=0), ring.max(axis=0)
        start_error, end_error = generator.normal(0, errors.jitter, (2, 2))
        rings[index] = (ring + (end - ring) * start_error + (ring - start) * end_error).astype(np.float32)
    boxes = np.reshape([compute_polygon_bounds([ring]) for ring in rings], (-1, 4)).astype(np.float32)
    polygons = create_polygon_column([ring] if has_masks else None for ring in rings)
    return Instances(boxes, np.zeros(len(rings), np.int64), np.full(len(rings), 0.8, np.float32), polygons=polygons)


def create_background(width: int, height: int, seed: int) -> np.ndarray:
    """Return a synthetic floor with random patches and joints."""
    generator = np.random.default_rng(seed)
    shades = generator.normal(160, 14, (height // 12, width // 12, 1)) * (1, 0.95, 0.85)
    pixels = cv2.resize(shades.clip(0, 255).astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    for start, end in generator.integers(0, (width, height), (30, 2, 2)).tolist():
        cv2.line(pixels, start, end, generator.uniform(110, 200, 3).tolist(), max(width // 320, 1), cv2.LINE_AA)
    return pixels


def create_capture(camera: str, pixels: np.ndarray, index: int) -> CapturedImage:
    """Return the capture of minute `index`."""
    digest = hashlib.sha256(pixels[::8].tobytes()).hexdigest()
    return CapturedImage(camera, START_TIME + timedelta(minutes=index), pixels, None, digest, f"{camera}/{index}")


def _draw_transient(pixels: np.ndarray, transient: _Transient) -> None:
    left, top, right, bottom = transient.box.astype(int).tolist()
    if transient.colour:
        cv2.rectangle(pixels, (left, top), (right, bottom), transient.colour, cv2.FILLED)
        cv2.rectangle(
            pixels, (left, (top + bottom) // 2), (right, bottom), [value / 2 for value in transient.colour], cv2.FILLED
        )
    elif right > left and bottom > top:
        x, y = np.meshgrid(np.linspace(-1, 1, right - left), np.linspace(-1, 1, bottom - top))
        depth = 0.45 * np.clip(4 * (1 - x**2 - y**2), 0, 1)
        pixels[top:bottom, left:right] = pixels[top:bottom, left:right] * (1 - depth[..., None])
