import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from sa_yolo.data.curation.duplicates import find_near_duplicates
from sa_yolo.data.curation.thumbnails import create_thumbnail
from tests.data.sets import make_random_image
from tests.support import build_labelled_image

SIZE = (320, 240)


def recompress_image(image):
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file)


def find_groups(images, names=None):
    labelled_images = [build_labelled_image([], [], path=name) for name in names or ["a.jpg"] * len(images)]
    return find_near_duplicates(labelled_images, [create_thumbnail(np.asarray(image)) for image in images])


EDITS = {
    "copy": lambda image: image,
    **{method.name: lambda image, method=method: image.transpose(method) for method in Image.Transpose},
    "recompressed": recompress_image,
    "stretched": lambda image: image.resize((128, 128)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "next frame": lambda image: image.crop((9, 5, 320, 240)),
    "tilted": lambda image: image.rotate(2, Image.Resampling.BILINEAR),
}


@pytest.mark.parametrize("edit", EDITS)
def test_find_near_duplicates_matches_edited_copy(edit):
    images = [make_random_image(seed, SIZE) for seed in range(20)]
    assert find_groups([*images, EDITS[edit](images[7])]) == [*range(20), 7]


def test_find_near_duplicates_ignores_featureless_similarity():
    bordered = [ImageOps.expand(make_random_image(seed, (320, 180)), (0, 70)) for seed in range(30)]
    blank = [Image.new("RGB", SIZE, colour) for colour in ("black", "white")]
    assert find_groups(bordered + blank) == list(range(32))


def test_find_near_duplicates_groups_slow_pan():
    scene = make_random_image(0, (640, 240))
    assert set(find_groups([scene.crop((left, 0, left + 320, 240)) for left in range(0, 320, 2)])) == {0}


def test_find_near_duplicates_uses_roboflow_names():
    names = ["t1_jpg.rf.3fa9c1.jpg", "t2_jpg.rf.aa01.jpg", "valid/t1_jpg.rf.b07e55.jpg"]
    assert find_groups([make_random_image(seed) for seed in range(3)], names) == [0, 1, 0]


def test_find_near_duplicates_searches_many_leaves(monkeypatch):
    monkeypatch.setattr("sa_yolo.data.curation.groups._LEAF_SIZE", 256)
    images = [make_random_image(seed, (96, 72)) for seed in range(300)]
    assert find_groups(images + [recompress_image(ImageOps.mirror(image)) for image in images[:60]]) == [
        *range(300),
        *range(60),
    ]
