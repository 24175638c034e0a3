"""Synthetic footage made of real labelled images: a panning video, and wide views that contain a few images each."""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.harness import inputs
from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.formats import read_dataset
from sa_yolo.inference.sources import list_inputs
from sa_yolo.io.images import decode_image
from sa_yolo.io.video import import_av

FPS = 25
FRAMES_PER_IMAGE = 75
WIDE_VIEW = (3840, 2160)
_SWAY = 0.02  # of the frame's height
_NOISE = 6  # the range of the noise, in grey levels
_IMAGES_PER_VIEW = 2
_FADE = 24  # px over which a pasted image fades into the background


class PanningCamera(NamedTuple):
    """A swaying camera that pans along a row of images. One image fills its frame."""

    images: Sequence[LabelledImage]
    width: int
    height: int

    def get_origin(self, frame: int) -> np.ndarray:
        """Return the frame's left and top in the row's pixels."""
        return np.float32([frame / FRAMES_PER_IMAGE * self.width, _SWAY * self.height * math.sin(frame / 9)])

    def get_ground_truth(self) -> Instances:
        """Return the ground truth in the row's pixels."""
        parts = []
        for index, image in enumerate(self.images):
            boxes = image.instances.boxes * np.tile([self.width / image.width, self.height / image.height], 2)
            parts.append(Instances(np.float32(boxes + [index * self.width, 0] * 2), image.instances.labels))
        return Instances.concatenate(parts)

    def iterate_frames(self) -> Iterator[np.ndarray]:
        """Yield the frames from the first image to the last, each with different noise."""
        size = (self.width, self.height)
        noise = np.random.default_rng(0).integers(_NOISE, size=(2 * self.height, self.width, 3), dtype=np.uint8)
        for index in range(len(self.images) - 1):
            pair = np.hstack([cv2.resize(decode_image(image.path), size) for image in self.images[index : index + 2]])
            for frame in range(index * FRAMES_PER_IMAGE, (index + 1) * FRAMES_PER_IMAGE):
                left, top = self.get_origin(frame) - [index * self.width, 0]
                shift = np.float32([[1, 0, -left], [0, 1, -top]])
                pixels = cv2.warpAffine(pair, shift, size, borderMode=cv2.BORDER_REPLICATE)
                yield cv2.add(pixels, noise[37 * frame % self.height :][: self.height])


def write_clip(path: Path, frames: Iterable[np.ndarray], width: int, height: int) -> None:
    """Encode H.264, as a camera does. A simpler codec would understate the cost of decoding."""
    av = import_av()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "superfast"}, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def compose_wide_view(
    images: Sequence[LabelledImage], background: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, Instances]:
    """Paste each image at its original size, at a random position in its own column of `background`."""
    width, height = WIDE_VIEW
    pixels = cv2.resize(background, WIDE_VIEW)
    column = width // len(images)
    parts = []
    for index, image in enumerate(images):
        left = index * column + random.integers(column - image.width)
        top = random.integers(height - image.height)
        x_distance, y_distance = (
            np.minimum(np.arange(side), np.arange(side)[::-1]) for side in (image.width, image.height)
        )
        weight = np.minimum(np.minimum.outer(y_distance, x_distance) / _FADE, 1).astype(np.float32)
        for x1, y1, x2, y2 in image.instances.boxes.astype(int):
            weight[y1:y2, x1:x2] = 1
        covered = pixels[top : top + image.height, left : left + image.width]
        covered[:] = cv2.blendLinear(decode_image(image.path), covered, weight, 1 - weight)
        parts.append(Instances(image.instances.boxes + np.float32([left, top] * 2), image.instances.labels))
    return pixels, Instances.concatenate(parts)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write a dataset of synthetic 3840x2160 views.")
    parser.add_argument("data", type=Path, help="a dataset with splits, whose images are under 1920 px wide")
    parser.add_argument("backgrounds", help="a directory of background images")
    parser.add_argument("out", type=Path, help="the output directory")
    options = parser.parse_args(arguments)
    dataset = read_dataset(options.data)
    backgrounds = [item.path for item in list_inputs([options.backgrounds]).inputs]
    splits = {split: images for split, images in dataset.splits.items() if images}
    random = np.random.default_rng(0)

    def iterate_views(split: str, split_backgrounds: list[str]) -> Iterator[np.ndarray]:
        for view_index, start in enumerate(range(0, len(splits[split]), _IMAGES_PER_VIEW)):
            background = decode_image(random.choice(split_backgrounds))
            pixels, instances = compose_wide_view(splits[split][start : start + _IMAGES_PER_VIEW], background, random)
            inputs.write_yolo_boxes(options.out / "labels" / split / f"{view_index}.txt", instances, *WIDE_VIEW)
            yield pixels

    for index, split in enumerate(splits):
        inputs.write_images(options.out / "images" / split, iterate_views(split, backgrounds[index :: len(splits)]))
    inputs.write_data_yaml(options.out, splits, dataset.class_names)


if __name__ == "__main__":
    main()
