"""Procedurally rendered substation scenes with oil stains, for the demo and the tests."""

import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import create_polygon_column, trace_polygons
from sa_yolo.io.files import get_cache_directory
from sa_yolo.io.yolo_writer import convert_to_yolo_boxes, write_yolo_labels, write_yolo_polygons

SCENARIOS = ("small", "cluttered", "several", "occluded")
CLASS_NAME = "oil stain (synthetic)"
SCENE_SIZE = 256
_STAIN_RADII = {"small": (5.5, 8), "cluttered": (9, 22), "several": (9, 15), "occluded": (9, 22)}
_PAINT_COLORS = np.array(
    [(168, 174, 178), (140, 160, 150), (186, 184, 170), (130, 150, 175), (200, 202, 204)], np.float32
)


def get_cached_scenes(scene_count: int) -> Path:
    """Return the directory of a YOLO dataset of `scene_count` scenes, split 8:1:1 and rendered on first use."""
    directory = get_cache_directory("synthetic-v1") / f"{scene_count}-scenes"
    if not directory.exists():
        try:
            temporary_directory = Path(tempfile.mkdtemp(dir=directory.parent))
        except OSError as error:
            raise UserError(
                f"Cannot write to {directory.parent} ({error.strerror}). Set SA_YOLO_CACHE to a writable directory."
            ) from None
        write_scenes(temporary_directory, scene_count)
        try:
            temporary_directory.rename(directory)
        except OSError:  # another process finished first
            shutil.rmtree(temporary_directory)
    return directory


def write_scenes(directory: Path, scene_count: int, with_polygons: bool = False) -> None:
    """Write a YOLO dataset of `scene_count` scenes to `directory`. Each scene depends only on its index.

    With `with_polygons`, the scenes are those of `draw_polygon_scene`, and the labels are YOLO-seg.
    """
    held_out_count = max(1, scene_count // 10)
    splits = ["test"] * held_out_count + ["val"] * held_out_count + ["train"] * scene_count
    for index, split in enumerate(splits[:scene_count]):
        scenario = SCENARIOS[index % len(SCENARIOS)]
        image_directory = directory / "images" / split / scenario
        label_directory = directory / "labels" / split / scenario
        image_directory.mkdir(parents=True, exist_ok=True)
        label_directory.mkdir(parents=True, exist_ok=True)
        label_file = label_directory / f"synthetic_{index:05}.txt"
        rng = np.random.default_rng(index)
        if with_polygons:
            pixels, instances = draw_polygon_scene(scenario, rng)
            write_yolo_polygons(label_file, instances, SCENE_SIZE, SCENE_SIZE)
        else:
            pixels, boxes = draw_scene(scenario, rng)
            write_yolo_labels(label_file, [0] * len(boxes), convert_to_yolo_boxes(boxes, SCENE_SIZE, SCENE_SIZE))
        Image.fromarray(pixels).save(image_directory / f"synthetic_{index:05}.jpg", quality=92)
    (directory / "data.yaml").write_text(
        "# Synthetic scenes drawn by sa_yolo. Scores on them say nothing about real photos.\n"
        f"train: images/train\nval: images/val\ntest: images/test\nnames: [{CLASS_NAME}]\n"
    )


def draw_scene(scenario: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Render one scene of a `scenario` in `SCENARIOS`.

    Returns:
        uint8 RGB pixels of shape (SCENE_SIZE, SCENE_SIZE, 3), and xyxy boxes of shape (N, 4) that enclose the
        visible part of each stain.
    """
    return _compose_scene(scenario, _SceneRenderer(rng, is_irregular=False)).render_image()


def draw_polygon_scene(scenario: str, rng: np.random.Generator) -> tuple[np.ndarray, Instances]:
    """Render a scene as `draw_scene` does, with larger, irregular stains, of which some have holes or several parts.

    Returns:
        The pixels, and each stain's box and polygons.
    """
    scene = _compose_scene(scenario, _SceneRenderer(rng, is_irregular=True))
    pixels, boxes = scene.render_image()
    polygons = create_polygon_column(trace_polygons(stain > 0) for stain in scene.stains)
    return pixels, Instances(boxes, np.zeros(len(boxes), np.int64), polygons=polygons)


def _compose_scene(scenario: str, scene: "_SceneRenderer") -> "_SceneRenderer":
    rng = scene.rng
    is_cluttered = scenario == "cluttered"
    scene.draw_yard(clutter_count=22 if is_cluttered else 3)
    scene.draw_transformer()
    distractor_count = rng.integers(3, 6) if is_cluttered else rng.integers(1, 3)
    for _ in range(distractor_count):
        scene.draw_rust()
        scene.draw_shadow()
    stain_count = rng.integers(3, 6) if scenario == "several" else 1
    for _ in range(stain_count):
        scene.draw_stain(rng.uniform(*_STAIN_RADII[scenario]))
    if scenario == "occluded":
        scene.draw_pipe_across(scene.stains[0])
    return scene


class _SceneRenderer:
    def __init__(self, rng: np.random.Generator, is_irregular: bool) -> None:
        self.rng = rng
        self.is_irregular = is_irregular
        self.pixels = np.zeros((SCENE_SIZE, SCENE_SIZE, 3), np.float32)
        self.stains: list[np.ndarray] = []
        self.tank = np.concatenate([rng.integers((12, 60), (50, 95)), rng.integers((205, 215), (245, 245))])

    def draw_yard(self, clutter_count: int) -> None:
        rng = self.rng
        horizon = int(rng.integers(100, 170))
        sky = np.array([150, 185, 225]) + rng.uniform(-25, 25)
        self.pixels[:] = sky + np.linspace(0, 45, SCENE_SIZE)[:, None, None]
        gravel = np.array([135, 128, 112]) + rng.uniform(-25, 25, 3) * 0.5 + 22 * self._sample_noise(90)[..., None]
        self.pixels[horizon:] = gravel[horizon:]
        for _ in range(clutter_count):  # masts, wires and shrubs
            start, end = rng.integers(0, SCENE_SIZE, (2, 2)).tolist()
            cv2.line(self.pixels, start, end, [rng.uniform(40, 130)] * 3, int(rng.integers(1, 3)))
            if rng.random() < 0.4:
                self._blend_color(self._make_blob_mask((start[0], horizon), rng.uniform(8, 24)), (55, 95, 50), 0.9)

    def draw_transformer(self) -> None:
        rng = self.rng
        left, top, right, bottom = self.tank.tolist()
        paint = _PAINT_COLORS[rng.integers(len(_PAINT_COLORS))] * rng.uniform(0.85, 1.1)
        gradient = np.linspace(rng.uniform(0.85, 1.1), rng.uniform(0.85, 1.1), SCENE_SIZE)
        lighting = gradient[:, None] + 0.03 * self._sample_noise(10)[..., None]
        self.pixels[top:bottom, left:right] = (paint * lighting)[top:bottom, left:right]
        first_fin = int(rng.integers(left, right - 70))
        for x in range(first_fin, first_fin + 66, int(rng.integers(6, 10))):
            self.pixels[top + 24 : bottom - 14, x : x + 2] *= 0.72
        self.pixels[top + 8 : top + 11, left:right] *= 0.65
        for x in range(left + 6, right, 14):  # the flange's bolts
            cv2.circle(self.pixels, (x, top + 5), 2, (paint * 0.5).tolist(), -1)
        for x in np.linspace(left + 30, right - 30, 3).astype(int).tolist():  # bushings
            for y in range(top - 4, top - 44, -6):
                cv2.ellipse(self.pixels, (x, y), (9, 3), 0, 0, 360, (120, 72, 56), -1)
        cv2.circle(self.pixels, self._sample_tank_point(), 7, (235, 235, 228), -1)

    def draw_rust(self) -> None:
        patch = self._make_blob_mask(self._sample_tank_point(), self.rng.uniform(7, 20)) * (
            self._sample_noise(70) + 0.9
        ).clip(0, 1)
        self._blend_color(patch, np.array([150, 78, 36]) * self.rng.uniform(0.8, 1.15), 0.85)

    def draw_shadow(self) -> None:
        shape = np.zeros((SCENE_SIZE, SCENE_SIZE), np.float32)
        corners = np.array(self._sample_tank_point()) + self.rng.integers(-40, 40, (4, 2))
        cv2.fillConvexPoly(shape, cv2.convexHull(corners.astype(np.int32)), 1)
        self._blend_color(cv2.GaussianBlur(shape, (0, 0), 2.5), (25, 30, 48), self.rng.uniform(0.25, 0.5))

    def draw_stain(self, radius: float) -> None:
        rng = self.rng
        for _ in range(20):  # attempts to avoid overlapping the other stains
            x, y = self._sample_tank_point()
            stain = self._make_blob_mask((x, y), radius)
            for _ in range(rng.integers(1, 4)):  # drips
                column = int(x + rng.uniform(-0.5, 0.5) * radius)
                length = int(radius * rng.uniform(1, 2))
                cv2.line(stain, (column, y), (column, y + length), 1, max(1, int(radius / 5)))
            if self.is_irregular:
                stain = self._add_lobes_and_hole(stain, (x, y), radius)
            if not any((cv2.dilate(stain, np.ones((9, 9))) * other_stain).any() for other_stain in self.stains):
                break
        oil = np.array([48, 36, 16]) * rng.uniform(0.6, 1.4)
        self._blend_color(cv2.GaussianBlur(stain, (0, 0), 0.8), oil, rng.uniform(0.7, 0.92))
        glint = self._make_blob_mask((x - int(radius / 4), y - int(radius / 4)), radius / 5) * stain
        self._blend_color(glint, (225, 215, 180), 0.45)
        self.stains.append(stain)

    def draw_pipe_across(self, stain: np.ndarray) -> None:
        x, y, width, height = cv2.boundingRect(stain.astype(np.uint8))
        centre = np.array([x, y]) + self.rng.uniform(0.25, 0.75, 2) * (width, height)
        angle = self.rng.uniform(0, np.pi)
        thickness = max(3, min(width, height) // 4)
        half_length = SCENE_SIZE * np.array([np.cos(angle), np.sin(angle)])
        start = (centre - half_length).astype(int).tolist()
        end = (centre + half_length).astype(int).tolist()
        cv2.line(self.pixels, start, end, (120, 124, 130), thickness)
        cv2.line(self.pixels, start, end, (196, 200, 205), thickness // 2)
        cv2.line(stain, start, end, 0, thickness)  # the occluded part is excluded from the box

    def render_image(self) -> tuple[np.ndarray, np.ndarray]:
        sensor_noise = self.rng.standard_normal(self.pixels.shape, np.float32) * 3
        pixels = cv2.GaussianBlur(self.pixels, (0, 0), 0.6) * self.rng.uniform(0.8, 1.15) + sensor_noise
        boxes = np.array([cv2.boundingRect(stain.astype(np.uint8)) for stain in self.stains], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        return pixels.clip(0, 255).astype(np.uint8), boxes

    def _add_lobes_and_hole(self, stain: np.ndarray, centre: tuple[int, int], radius: float) -> np.ndarray:
        rng = self.rng
        for angle in rng.uniform(0, 2 * np.pi, rng.integers(2, 5)):
            x, y = (centre + rng.uniform(0.8, 1.5) * radius * np.array([np.cos(angle), np.sin(angle)])).tolist()
            stain = np.maximum(stain, self._make_blob_mask((int(x), int(y)), radius * rng.uniform(0.4, 0.8)))
        return stain * (1 - self._make_blob_mask(centre, 0.4 * radius)) if rng.random() < 0.5 else stain

    def _sample_tank_point(self) -> tuple[int, int]:
        x, y = self.rng.integers(self.tank[:2] + 18, self.tank[2:] - (18, 34)).tolist()
        return x, y

    def _make_blob_mask(self, centre: tuple[int, int], radius: float) -> np.ndarray:
        angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
        radial_noise = sum(self.rng.uniform(0, 0.16) * np.sin(k * angles + self.rng.uniform(0, 7)) for k in (2, 3, 5))
        vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * radius * self.rng.uniform(0.8, 1.2, 2)
        points = (vertices * (1 + np.asarray(radial_noise))[:, None] + centre).round().astype(np.int32)
        return cv2.fillPoly(np.zeros((SCENE_SIZE, SCENE_SIZE), np.float32), [points], 1)

    def _sample_noise(self, grid_size: int) -> np.ndarray:
        return cv2.resize(self.rng.standard_normal((grid_size, grid_size), np.float32), (SCENE_SIZE, SCENE_SIZE))

    def _blend_color(self, mask: np.ndarray, color: np.ndarray | tuple[int, int, int], opacity: float) -> None:
        x, y, width, height = cv2.boundingRect((mask > 0.004).astype(np.uint8))
        area = self.pixels[y : y + height, x : x + width]
        area += (np.asarray(color, np.float32) - area) * (opacity * mask[y : y + height, x : x + width, None])
