import base64
import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from sa_yolo.data.curation.perceptual_hash import MIN_MATCH_SIMILARITY, compute_hashes, find_nearest_hashes
from sa_yolo.data.curation.thumbnails import create_thumbnail
from tests.data.sets import make_random_image

IMAGES = [make_random_image(seed, (160, 120)) for seed in range(60)]


def hash_images(images):
    return compute_hashes([create_thumbnail(np.asarray(image.convert("RGB"))) for image in images])


def recompress_image(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=30)
    return Image.open(file)


EDITS = {
    **{method.name: lambda image, method=method: image.transpose(method) for method in Image.Transpose},
    "shrunk": lambda image: image.resize((48, 36)),
    "stretched": lambda image: image.resize((100, 100)),
    "grey": ImageOps.grayscale,
}


@pytest.mark.parametrize("edit", EDITS)
def test_hash_matches_only_edited_copies(edit):
    edited_hashes = hash_images(recompress_image(EDITS[edit](image)) for image in IMAGES)
    indices, similarities = find_nearest_hashes(edited_hashes, hash_images(IMAGES[:30]))
    assert indices[:30].tolist() == list(range(30))
    assert similarities[:30].min() >= MIN_MATCH_SIMILARITY > similarities[30:].max()


def test_hash_ignores_featureless_similarity():
    bordered = [ImageOps.expand(image, (0, 40)) for image in IMAGES]
    blank = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white")]
    _, similarities = find_nearest_hashes(
        hash_images([*bordered[:30], blank[0]]), hash_images([*bordered[30:], blank[1]])
    )
    assert similarities.max() < MIN_MATCH_SIMILARITY


def test_hash_is_invariant_to_dct_signs():
    """A hash therefore cannot reveal the image's content."""
    grey_image = create_thumbnail(np.asarray(IMAGES[0])).astype(np.float32)
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), grey_image.shape)
    scrambled = cv2.idct(cv2.dct(grey_image) * signs)
    assert abs(np.corrcoef(grey_image.ravel(), scrambled.ravel())[0, 1]) < 0.3
    np.testing.assert_array_equal(compute_hashes([scrambled]), compute_hashes([grey_image]))


def test_hash_matches_stored_value():
    stored = np.frombuffer(base64.b64decode("DzOGEKO8dxxLuNxl8qVV9gI2gNP0R6XWfq4IsJmbjTyeil9G"), np.uint8)
    assert find_nearest_hashes(hash_images(IMAGES[:1]), stored[None])[1] > 0.95
