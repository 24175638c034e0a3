import struct
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from sa_yolo.io.camera import read_capture_metadata
from sa_yolo.io.high_bit_depth import normalize_percentiles
from sa_yolo.io.image_loading import OversizedImageError, UnreadableImageError
from sa_yolo.io.images import decode_image, has_multiple_pages, read_header, read_pages
from tests.data.sets import make_random_image

INVERSE_TRANSPOSES = dict(
    zip(range(2, 9), (0, 3, 1, 5, 2, 6, 4), strict=True)
)  # the transposition that each orientation undoes


def assert_decodes_to(path, expected, tolerance=6):
    pixels = decode_image(path)
    assert pixels.dtype == np.uint8
    assert read_header(path)[:2] == pixels.shape[1::-1] == expected.size
    assert np.abs(pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean() < tolerance


def build_png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSES)
def test_decode_applies_exif_orientation(suffix, orientation):
    exif = Image.Exif()
    exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
    make_random_image(0).transpose(INVERSE_TRANSPOSES[orientation]).save(
        f"a.{suffix}", exif=exif, **({} if suffix == "tif" else {"quality": 98})
    )
    assert_decodes_to(f"a.{suffix}", make_random_image(0))
    assert read_header(f"a.{suffix}").orientation == orientation


def test_decode_applies_png_orientation_after_pixel_data():
    exif = Image.Exif()
    exif[0x0112] = 6
    make_random_image(0).transpose(INVERSE_TRANSPOSES[6]).save("a.png")
    content = Path("a.png").read_bytes()
    Path("a.png").write_bytes(content[:-12] + build_png_chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])
    assert_decodes_to("a.png", make_random_image(0))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "jpg"),
        ("CMYK", "jpg"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("1", "png"),
        ("RGB", "bmp"),
        ("RGBA", "webp"),
        ("CMYK", "tif"),
    ],
)
def test_decode_converts_colour_modes(mode, suffix):
    make_random_image(0).convert(mode).save(f"a.{suffix}", **({} if suffix == "tif" else {"quality": 98}))
    assert_decodes_to(f"a.{suffix}", make_random_image(0).convert(mode))


def test_decode_reads_camera_jpeg_variants():
    make_random_image(0).save(
        "mpo.jpg", "MPO", save_all=True, append_images=[make_random_image(1, (16, 12))], quality=98
    )
    make_random_image(0).save("long.jpg", progressive=True, icc_profile=bytes(150_000), quality=98)
    Path("tail.jpg").write_bytes(Path("long.jpg").read_bytes() + b"a motion photo's video")
    make_random_image(0).save("png.jpg", "PNG")
    for name in ("mpo", "long", "tail", "png"):
        assert_decodes_to(f"{name}.jpg", make_random_image(0))


@pytest.mark.parametrize(
    ("name", "channels", "dtype"),
    [
        ("a.png", 1, np.uint16),
        ("a.tif", 1, np.uint16),
        ("a.png", 3, np.uint16),
        ("a.tif", 3, np.uint16),
        ("a.tif", 1, np.float32),
    ],
)
def test_decode_normalizes_narrow_thermal_range_despite_dead_pixels(name, channels, dtype):
    ramp = np.tile(np.arange(200), (100, 1))
    pixels = np.repeat((29_000 + ramp).astype(dtype)[..., None], channels, 2)
    pixels[0, 0], pixels[0, 1] = 0, 65_535
    cv2.imwrite(name, pixels)
    assert_decodes_to(name, Image.fromarray((ramp * 255 / 199).round().astype(np.uint8)), tolerance=1)


def test_decode_downscales_jpeg_to_long_side():
    Image.new("RGB", (2000, 1500)).save("a.jpg")
    assert decode_image("a.jpg", 416).shape == (375, 500, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "is_rejected"), [(17_000, False), (17_400, True), (60_000, True)])
def test_read_header_enforces_pixel_limit(side, is_rejected):
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    Path("a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT", b"x") + build_png_chunk(b"IEND", b"")
    )
    make_random_image(0).save("a.jpg")
    Path("a.jpg").write_bytes(
        Path("a.jpg").read_bytes().replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, side, side))
    )
    for name in ("a.png", "a.jpg"):
        if is_rejected:
            with pytest.raises(OversizedImageError):
                read_header(name)
        else:
            assert read_header(name)[:2] == (side, side)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_read_header_detects_truncated_file(suffix):
    make_random_image(0, (300, 200)).save(path := Path(f"a.{suffix}"))
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(UnreadableImageError):
        read_header(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_decode_restores_pillow_pixel_limit(suffix, monkeypatch):
    Image.new("L", (2000, 1500)).save(f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_100_000)
    warnings.simplefilter("error")
    filters = list(warnings.filters)
    assert decode_image(f"a.{suffix}").shape == (1500, 2000, 3)
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (1_100_000, filters)


def test_decode_reads_heic_without_registering_plugin():
    path = Path(__file__).with_name("on_its_side.heic")  # made for this test, with a thumbnail and a position
    expected = np.zeros((64, 96, 3), np.uint8)
    expected[:32, :48] = (255, 0, 0)
    expected[32:, 48:] = (0, 0, 255)
    assert_decodes_to(path, Image.fromarray(expected))
    assert read_capture_metadata(path).latitude == 43.5
    assert not has_multiple_pages(path)
    assert "HEIF" not in Image.OPEN

    Path("cut.heic").write_bytes(path.read_bytes()[:-330])
    with pytest.raises(UnreadableImageError):
        decode_image("cut.heic")


@pytest.mark.parametrize("suffix", ["avif", "gif", "jp2", "ppm"])
def test_decode_reads_uncommon_formats(suffix):
    make_random_image(0).save(f"a.{suffix}")
    assert_decodes_to(f"a.{suffix}", make_random_image(0), tolerance=10)


@pytest.mark.parametrize(
    ("name", "tags"), [("a.NEF", {}), ("renamed.tif", {50706: b"\1\4\0\0"}), ("preview.tif", {254: 1})]
)
def test_decode_rejects_raw_preview(name, tags):
    make_random_image(0).save(name, "TIFF", tiffinfo=tags)
    for read in (read_header, decode_image):
        with pytest.raises(UnreadableImageError, match="RAW"):
            read(name)


def save_tiff(path, *pages):
    """Write a multi-page TIFF. Each page is a pair of an image and its subfile type."""
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for page, subfile_type in pages:
            page.save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()


def test_read_pages_skips_tiff_auxiliary_pages():
    overview = (make_random_image(9, (16, 12)), 1)
    save_tiff("one.tif", overview, (make_random_image(0), 0), (make_random_image(0).convert("1"), 4), overview)
    assert not has_multiple_pages("one.tif")
    assert_decodes_to("one.tif", make_random_image(0))

    save_tiff("two.tif", (make_random_image(0), 2), overview, (make_random_image(1, (80, 40)), 2))
    assert has_multiple_pages("two.tif")
    assert [page.shape for page in read_pages("two.tif")] == [(48, 64, 3), (40, 80, 3)]
    np.testing.assert_array_equal(decode_image("two.tif", page=2), make_random_image(1, (80, 40)))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_read_pages_yields_animation_frames(suffix):
    grey_images = [Image.new("RGB", (32, 32), (level,) * 3) for level in (0, 100, 200)]
    grey_images[0].save(f"a.{suffix}", save_all=True, append_images=grey_images[1:], lossless=True)
    assert [page.mean() for page in read_pages(f"a.{suffix}", start_index=1)] == [100, 200]


def test_read_pages_decodes_each_16_bit_colour_page():
    ramp = np.repeat(np.tile(np.arange(256, dtype=np.uint16), (8, 1))[..., None], 3, 2) + 900
    cv2.imwritemulti("a.tif", [ramp, ramp[:, ::-1]])
    assert [page[0, 0, 0] for page in read_pages("a.tif")] == [0, 255]


@pytest.mark.parametrize(
    ("name", "dtype", "fill", "save_options"),
    [
        ("a.tif", np.float32, -123, {"tiffinfo": {42113: "-123"}}),
        ("a.tif", np.float32, 1e20, {"tiffinfo": {42113: "1e+20"}}),
        ("a.tif", np.float32, np.nan, {"tiffinfo": {42113: "nan"}}),
        ("a.tif", np.float32, np.finfo(np.float32).min, {}),
        ("a.tif", np.float32, -np.inf, {}),
        ("a.tif", np.float32, -9999, {}),
        ("a.tif", np.int32, -32768, {}),
        ("a.tif", np.uint16, 0, {}),
        ("a.tif", np.uint16, 65535, {"tiffinfo": {42113: "65535"}}),
        ("a.png", np.uint16, 7, {"transparency": 7}),
    ],
)
def test_normalization_excludes_no_data(name, dtype, fill, save_options):
    samples = np.tile(np.arange(256), (40, 1)).astype(dtype) + 3000
    samples[:10] = fill
    Image.fromarray(samples).save(name, **save_options)
    pixels = decode_image(name)[..., 0]
    assert not pixels[:10].any()
    assert pixels[20].tolist() == list(range(256))


@pytest.mark.parametrize(
    ("dtype", "band_count", "fill", "save_options"),
    [
        (np.float64, 1, np.finfo(np.float64).min, {}),
        (np.uint32, 1, 2**32 - 1, {"extratags": [(42113, "s", 0, "4294967295")]}),
        (np.float32, 3, -77, {"extratags": [(42113, "s", 0, "-77")], "photometric": "rgb"}),
        (np.uint16, 3, 0, {"photometric": "rgb", "planarconfig": "separate"}),
        (np.float32, 2, 5, {"extrasamples": ["unassalpha"], "photometric": "minisblack", "compression": "zlib"}),
    ],
)
def test_decode_reads_geotiff_variants(dtype, band_count, fill, save_options):
    samples = np.repeat(np.tile(np.arange(256), (40, 1))[..., None], band_count, 2).astype(dtype) + 3000
    if band_count == 2:
        samples[..., 1] = 255
    samples[:10] = (fill, 0) if band_count == 2 else fill
    if "planarconfig" in save_options:
        samples = np.moveaxis(samples, 2, 0)
    tifffile.imwrite("a.tif", samples.squeeze(), **save_options)
    assert read_header("a.tif")[:2] == (256, 40)
    assert decode_image("a.tif")[20, :, 0].tolist() == list(range(256))


def test_normalization_excludes_transparent_pixels():
    samples = np.repeat(np.tile(np.arange(256, dtype=np.uint16), (40, 1))[..., None], 4, 2) + 3000
    samples[..., 3] = 65535
    samples[:10] = (50_000, 50_000, 50_000, 0)
    cv2.imwrite("a.png", samples)
    assert decode_image("a.png")[20, :, 0].tolist() == list(range(256))


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=30), st.integers(1, 30))
def test_normalization_is_monotonic_regardless_of_nan_padding(values, nan_count):
    row = np.sort(np.float32(values))[None]
    unpadded_result = normalize_percentiles(row)
    assert (np.diff(unpadded_result[0].astype(int)) >= 0).all()
    padded = np.pad(row, ((0, 0), (0, nan_count)), constant_values=np.nan)
    np.testing.assert_array_equal(normalize_percentiles(padded)[:, : len(values)], unpadded_result)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP"]), st.integers(0, 300), st.integers(0, 255))
def test_decode_handles_corrupt_byte(format, byte_index, value):
    exif = Image.Exif()
    exif[0x0112] = 6
    make_random_image(0).save("a", format, exif=exif)
    content = bytearray(Path("a").read_bytes())
    content[byte_index] = value
    Path("a").write_bytes(content)
    with suppress(UnreadableImageError, OversizedImageError):
        assert read_header("a")[:2] == decode_image("a").shape[1::-1]


@pytest.mark.parametrize("planar_configuration", ["contig", "separate"])
@pytest.mark.parametrize(
    ("extra_sample", "band_range"), [("unspecified", 1), ("unspecified", 900), ("unassalpha", 900)]
)
def test_near_infrared_band_is_not_applied_as_alpha(planar_configuration, extra_sample, band_range):
    rng = np.random.default_rng(0)
    bands = np.dstack([rng.integers(100, 4000, (24, 32, 3)), 1 + rng.integers(band_range, size=(24, 32))])
    bands[:, :16, 3] = 0
    for name, samples, extra_samples in (("rgb.tif", bands[..., :3], []), ("nir.tif", bands, [extra_sample])):
        samples = np.moveaxis(samples, 2, 0) if planar_configuration == "separate" else samples
        options = {"photometric": "rgb", "planarconfig": planar_configuration, "extrasamples": extra_samples}
        tifffile.imwrite(name, samples.astype(np.uint16), **options)
    assert np.array_equal(decode_image("nir.tif"), decode_image("rgb.tif"))


def test_16_bit_white_is_zero_tiff_is_not_inverted():
    samples = np.random.default_rng(0).integers(100, 4000, (24, 32), np.uint16)
    tifffile.imwrite("black.tif", samples, photometric="minisblack")
    tifffile.imwrite("white.tif", 65535 - samples, photometric="miniswhite")
    assert np.abs(decode_image("white.tif").astype(int) - decode_image("black.tif")).max() <= 1
