"""Tests of the cache of resized images."""

import logging
import os

import numpy as np

from sa_yolo.core import progress
from sa_yolo.data import image_cache
from sa_yolo.data.formats import read_dataset
from tests.data.sets import write_image, write_single_image_dataset


def test_cache_decodes_image_once_until_modified(monkeypatch):
    write_single_image_dataset("voc")
    (labelled_image,), decode_calls, original_decode = read_dataset("set").images, [], image_cache.decode_image
    monkeypatch.setattr(
        image_cache, "decode_image", lambda *arguments: decode_calls.append(1) or original_decode(*arguments)
    )
    first_pixels = image_cache.ImageCache(32).load_image(labelled_image)
    assert first_pixels.shape == (24, 32, 3)
    assert np.array_equal(image_cache.ImageCache(32).load_image(labelled_image), first_pixels)
    assert len(decode_calls) == 1

    original_stat = labelled_image.path.stat()
    write_image("a.jpg", seed=1)
    os.utime(labelled_image.path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert not np.array_equal(image_cache.ImageCache(32).load_image(labelled_image), first_pixels)


def test_cache_rebuilds_damaged_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("SA_YOLO_CACHE", str(tmp_path / "cache"))
    write_single_image_dataset("voc")
    images, cache = read_dataset("set").images, image_cache.ImageCache(32)
    first_pixels = cache.load_image(images[0])
    (entry,) = cache.directory.iterdir()
    entry.write_bytes(b"short")
    assert np.array_equal(cache.load_image(images[0]), first_pixels)


def test_cache_evicts_unused_entries(monkeypatch, tmp_path):
    monkeypatch.setenv("SA_YOLO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(image_cache, "MAX_CACHE_BYTES", 100)
    write_single_image_dataset("voc")
    images, cache = read_dataset("set").images, image_cache.ImageCache(32)
    cache.load_image(images[0])
    (entry,) = cache.directory.iterdir()
    image_cache.ImageCache(64).load_image(images[0])
    cache.evict_entries(images)
    assert list(cache.directory.iterdir()) == [entry]


def test_map_images_logs_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_FIRST_RECORD_SECONDS", 0)
    write_single_image_dataset("voc")
    images = read_dataset("set").images * 3
    with caplog.at_level(logging.INFO, "sa_yolo"):
        assert image_cache.map_images(lambda labelled_image: labelled_image.width, images, "Reading") == [64] * 3
    assert caplog.messages[0].startswith("Reading: 1 of 3")
