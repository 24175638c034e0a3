"""Synthetic stains, a segmenter that finds them by colour, and a tiny randomly initialized SAM 2."""

import json
import threading
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sa_yolo.segmentation.segmenter import SamLoader

RING_BOX = (40, 60, 140, 160)  # a disc of radius 50, with a hole of radius 20
RING_AREA = np.pi * (50**2 - 20**2)
DISC_BOX = (200, 30, 260, 90)
DISC_AREA = np.pi * 30**2
_LOGIT_SIZE = 128


def write_stain_image(path, size=(320, 240), background=220):
    pixels = np.full((size[1], size[0], 3), background, np.uint8)
    y, x = np.mgrid[:240, :320] + 0.5
    ring_distances = np.hypot(x - 90, y - 110)
    pixels[:240, :320][((ring_distances > 20) & (ring_distances < 50)) | (np.hypot(x - 230, y - 60) < 30)] = 30
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_coco_split(directory, split, annotations_by_name, size=(320, 240)):
    """Write stain images with their annotations, which are dicts with an xyxy `box` and any COCO fields."""
    images, annotations = [], []
    for image_id, (name, image_annotations) in enumerate(annotations_by_name.items()):
        write_stain_image(directory / split / name, size, background=200 + ord(name[0]) % 50)
        images.append({"id": image_id, "file_name": name, "width": size[0], "height": size[1]})
        for annotation in image_annotations:
            x1, y1, x2, y2 = annotation["box"]
            defaults = {"id": len(annotations), "image_id": image_id, "category_id": 1}
            annotations.append(defaults | {"bbox": [x1, y1, x2 - x1, y2 - y1]} | annotation)
    categories = [{"id": 1, "name": "oil"}, {"id": 2, "name": "rust"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / split / "annotations.json").write_text(json.dumps(content))


def write_stain_dataset(directory):
    """Write four boxes to segment, a polygon, an ignored region and a negative image."""
    triangle = {"box": DISC_BOX, "segmentation": [[200, 30, 260, 30, 230, 90]]}
    train = {
        "a.png": [{"box": RING_BOX}, {"box": DISC_BOX, "category_id": 2}],
        "b.png": [triangle, {"box": RING_BOX, "iscrowd": 1}, {"box": (250, 180, 300, 230)}],  # the last is empty
        "c.png": [],
    }
    write_coco_split(directory, "train", train)
    write_coco_split(directory, "val", {"d.png": [{"box": (30, 50, 150, 170)}]})  # a loose box
    return directory


class ColourSegmenter:
    """Returns the dark components in the prompt's box or under its positive points, without the negative ones."""

    def __init__(self):
        self.encoded_shapes = []
        self.may_encode = threading.Event()
        self.may_encode.set()

    def encode_image(self, pixels):
        assert self.may_encode.wait(timeout=120)
        self.encoded_shapes.append(pixels.shape[:2])
        return 125 - cv2.resize(np.float32(pixels[..., 0]), (_LOGIT_SIZE,) * 2, interpolation=cv2.INTER_AREA)

    def predict_logits(self, embedding, prompt):
        _, components = cv2.connectedComponents(np.uint8(embedding > 0))
        x1, y1, x2, y2 = (np.array(prompt.box or [0] * 4) * _LOGIT_SIZE).astype(int)
        selected = set(components[y1:y2, x1:x2].ravel())
        for x, y, is_positive in prompt.points:
            (selected.add if is_positive else selected.discard)(components[int(y * _LOGIT_SIZE), int(x * _LOGIT_SIZE)])
        return np.where(np.isin(components, list(selected)), embedding, -np.abs(embedding))


class FakeLoader(SamLoader):
    """Provides a `ColourSegmenter`, and counts the loads."""

    def __init__(self, is_downloaded=True):
        super().__init__()
        self.is_downloaded = is_downloaded
        self.segmenter = ColourSegmenter()
        self.load_count = 0

    def find_directory(self):
        return Path() if self.is_downloaded else None

    def load_segmenter(self):
        self.load_count += 1
        return self.segmenter


def write_tiny_sam(directory):
    import torch
    from transformers import Sam2Config, Sam2Model

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "num_attention_heads_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
    }
    config = Sam2Config(
        vision_config={"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32},
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    Sam2Model(config).save_pretrained(directory)
    return directory
