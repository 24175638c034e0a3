"""Datasets of numbered images, and stand-in models that hold only a provenance record, for split and leakage tests."""

import io
import json
from functools import cache
from pathlib import Path

from PIL import Image, ImageOps

from sa_yolo.data.curation.preparation import PreparedDataset, prepare_dataset
from sa_yolo.data.curation.provenance import ProvenanceRecord
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from tests.data.sets import make_random_image

IMAGE_SIZE = (96, 72)
LABEL_ROW = "0 0.3 0.5 0.4 0.4\n"


@cache
def encode_jpeg(image_id):
    file = io.BytesIO()
    make_random_image(image_id, IMAGE_SIZE).save(file, "JPEG")
    return file.getvalue()


def add_images(directory, image_ids, split=""):
    """Write each image as ID.jpg. After any edit, its name still starts with that id."""
    for kind in ("images", "labels"):
        Path(directory, kind, split).mkdir(parents=True, exist_ok=True)
    for image_id in image_ids:
        Path(directory, "images", split, f"{image_id}.jpg").write_bytes(encode_jpeg(image_id))
        get_label_path(Path(directory, "images", split, f"{image_id}.jpg")).write_text(LABEL_ROW)
    Path(directory, "classes.txt").write_text("oil\n")


def add_split_images(directory, **splits):
    for split, image_ids in splits.items():
        add_images(directory, image_ids, split)


def get_label_path(path):
    return Path(*("labels" if part == "images" else part for part in path.parts)).with_suffix(".txt")


def list_image_paths(directory):
    return sorted(Path(directory, "images").rglob("*.jpg"))


def add_jpeg_comment(path):
    """Change the file's size, but no pixel."""
    content = path.read_bytes()
    path.write_bytes(content[:20] + b"\xff\xfe\x00\x08site 7" + content[20:])


def rename_image(path):
    renamed = path.with_stem(f"{path.stem} x")
    get_label_path(path).rename(get_label_path(renamed))
    path.rename(renamed)


def recompress_image(path):
    Image.open(path).save(path, quality=60)


def shrink_image(path):
    Image.open(path).resize((64, 48)).save(path)


def mirror_image(path):
    ImageOps.mirror(Image.open(path)).save(path)
    get_label_path(path).write_text(LABEL_ROW.replace("0.3", "0.7"))


EDITS = (add_jpeg_comment, rename_image, recompress_image, shrink_image, mirror_image)


def prepare_for_models(path, purpose, *models, size=64, **options) -> PreparedDataset:
    return prepare_dataset(
        read_dataset(path), ImageCache(size), purpose, [get_provenance(model) for model in models], **options
    )


def get_provenance(model) -> ProvenanceRecord:
    """Return the provenance record that a checkpoint would store for a prepared dataset."""
    if isinstance(model, ProvenanceRecord):
        return model
    return ProvenanceRecord(json.loads(json.dumps(model.seen)), model.split)


def get_image_ids(result, split):
    return {int(image.path.stem.split()[0]) for image in result.source.splits[split]}


def join_messages(result):
    return "\n".join(result.messages)
