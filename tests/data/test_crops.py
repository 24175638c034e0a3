import numpy as np
import pytest
from PIL import Image

from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading.crops import TileCropper
from tests.support import build_labelled_image


@pytest.mark.parametrize("tile_size", [96, 128, 300])
def test_cropper_samples_tiles_at_tile_scale(tile_size, tmp_path):
    pixels = np.zeros((1000, 1500, 3), np.uint8)
    pixels[490:530, 750:790] = 255  # spans four cached blocks
    Image.fromarray(pixels).save("a.png")
    large_image = build_labelled_image([750, 490, 790, 530], [0], (1500, 1000), tmp_path / "a.png")
    cropper = TileCropper(ImageCache(128), tile_size)
    crops = [cropper.sample_tile(large_image, np.random.default_rng(seed)) for seed in range(60)]
    instance_counts = [None if crop is None else len(crop.instances) for crop in crops]
    assert instance_counts.count(1) > 25
    assert 4 < instance_counts.count(0) < 25
    assert 4 < instance_counts.count(None) < 25

    foreground_crops = [crop for crop in crops if crop and len(crop.instances)]
    for crop in foreground_crops:
        rows, columns = np.nonzero(crop.pixels[..., 0] > 127)
        white_bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert crop.pixels.shape == (128, 128, 3)
        np.testing.assert_allclose(white_bounds, crop.instances.boxes[0], atol=1.1)
    widths = [crop.instances.boxes[0, 2] - crop.instances.boxes[0, 0] for crop in foreground_crops]
    assert np.median(widths) == pytest.approx(40 * 128 / tile_size, abs=0.1)

    (entry,) = cropper.cache.directory.glob(f"{cropper.cache.get_entry_path(large_image).name}-*")
    entry.write_bytes(entry.read_bytes()[:100])
    foreground_seed = instance_counts.index(1)
    np.testing.assert_array_equal(
        cropper.sample_tile(large_image, np.random.default_rng(foreground_seed)).pixels, crops[foreground_seed].pixels
    )
