import shutil
import struct
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from sa_yolo.io.image_loading import UnreadableImageError
from sa_yolo.io.video import TimestampNormalizer, read_video
from sa_yolo.io.video_writer import VideoWriter


def create_grey_frame(frame_index, size=(48, 64)):
    return np.full((*size, 3), 20 + 4 * frame_index, np.uint8)


def encode_video(path, codec="libx264", count=30, audio_seconds=0, format=None, **container_options):
    """Encode 10 fps video of increasing brightness, with noise so that the frames dominate the file size."""
    noise = np.random.default_rng(0).integers(16, size=(count, 48, 64, 3), dtype=np.uint8)
    with av.open(str(path), "w", format, container_options=container_options) as container:
        video_stream = container.add_stream(codec, 10, {"qp": "5"} if codec == "libx264" else {}, width=64, height=48)
        video_stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio_stream = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for frame_index in range(count):
            container.mux(
                video_stream.encode(
                    av.VideoFrame.from_ndarray(create_grey_frame(frame_index) + noise[frame_index], "rgb24")
                )
            )
        container.mux(video_stream.encode())
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            silence.pts = 0
            silence.time_base = Fraction(1, 8000)
            container.mux([*audio_stream.encode(silence), *audio_stream.encode()])


@pytest.mark.parametrize(
    ("name", "codec", "audio_seconds"),
    [
        ("a.mp4", "libx264", 9),
        ("a.mkv", "libx264", 9),
        ("a.flv", "libx264", 9),
        ("a.ts", "libx264", 9),
        ("a.avi", "libx264", 9),
        ("a.avi", "mjpeg", 0),
        ("a.wmv", "wmv2", 0),
        ("a.webm", "libvpx", 0),
        ("a.3gp", "libx264", 0),
        ("a.m2ts", "libx264", 0),
        ("a.h264", "libx264", 0),
        ("at 10:20 漏油.mov", "libx264", 0),
    ],
)
def test_read_video_yields_timed_frames_despite_longer_audio(name, codec, audio_seconds):
    encode_video(Path(name).absolute(), codec, audio_seconds=audio_seconds)
    frames = list(read_video(name))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(30) / 10, abs=0.002)
    assert [frame.pixels.mean() for frame in frames] == pytest.approx(27.5 + 4 * np.arange(30), abs=4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
def test_read_video_raises_after_frames_of_truncated_file(name):
    encode_video(name, **({"movflags": "faststart"} if name == "a.mp4" else {}))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    frames = []
    with pytest.raises(UnreadableImageError, match="damaged"):
        frames.extend(read_video(name))
    assert 5 < len(frames) < 20


def test_read_video_continues_after_corrupt_packet():
    encode_video("a.mp4", "mjpeg")
    content = bytearray(Path("a.mp4").read_bytes())
    middle = len(content) // 2
    content[middle : middle + 2000] = bytes(2000)
    Path("a.mp4").write_bytes(content)
    frames = []
    with pytest.raises(UnreadableImageError, match="could not be decoded"):
        frames.extend(read_video("a.mp4"))
    assert frames[-1].seconds == pytest.approx(2.9)


def test_read_video_normalizes_narrow_thermal_range():
    levels = np.tile(np.arange(256, dtype=np.uint16), (16, 1)) + 29_000
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=256, height=16, pix_fmt="gray16le")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(levels, "gray16le")), *stream.encode()])
    assert next(read_video("a.mkv")).pixels[0, :, 0].tolist() == list(range(256))


def test_read_video_continues_time_across_concatenated_recordings():
    encode_video("a.ts")
    Path("joined.ts").write_bytes(Path("a.ts").read_bytes() * 2)
    assert [frame.seconds for frame in read_video("joined.ts")] == pytest.approx(np.arange(60) / 10)


def test_read_video_rejects_disguised_playlist():
    encode_video("other.ts")
    Path("a.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    with pytest.raises(UnreadableImageError):
        next(read_video("a.mp4"))


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_read_video_applies_display_matrix(matrix, transform):
    def pack_matrix(*coefficients):
        a, b, c, d = (value << 16 for value in coefficients)
        return struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30)

    encode_video("a.mp4", count=1)
    (stored,) = read_video("a.mp4")
    content = Path("a.mp4").read_bytes()
    start = content.index(pack_matrix(1, 0, 0, 1), content.index(b"tkhd"))
    Path("a.mp4").write_bytes(content[:start] + pack_matrix(*matrix) + content[start + 36 :])
    np.testing.assert_array_equal(next(read_video("a.mp4")).pixels, transform(stored.pixels))


@given(st.lists(st.none() | st.floats(-1e4, 1e4), min_size=1))
def test_normalized_timestamps_increase_from_zero(timestamps):
    timeline = TimestampNormalizer(25)
    seconds = [timeline.normalize_timestamp(timestamp) for timestamp in timestamps]
    assert seconds[0] == pytest.approx(0, abs=1e-9)
    assert (np.diff(seconds) > 0).all()


def write_grey_video(times, fps, size=(48, 64), name="a.mp4"):
    with closing(VideoWriter(Path(name), size[1], size[0], fps)) as writer:
        for frame_index, seconds in enumerate(times):
            writer.write_frame(create_grey_frame(frame_index, size), seconds)


@pytest.mark.parametrize(
    ("times", "fps"),
    [
        ([0, 0.03, 0.07, 2.5, 2.6, 9, 9.01], 30),
        (np.arange(5) * 1001 / 30_000, 29.97),
        (np.arange(5) * 60, 1 / 60),
        (np.arange(5) / 2000, 2000),
        ([0], 25),
    ],
)
def test_video_writer_preserves_frame_times(times, fps):
    write_grey_video(times, fps, size=(47, 63))
    frames = list(read_video("a.mp4"))
    assert [frame.seconds for frame in frames] == pytest.approx(times, abs=1e-4)
    assert [frame.pixels.mean() for frame in frames] == pytest.approx(20 + 4 * np.arange(len(times)), abs=2)


def test_video_writer_output_plays_in_browser_even_if_unclosed(tmp_path):
    with closing(VideoWriter(Path("finished.mp4"), 63, 47, 10)) as writer:
        for frame_index in range(30):
            writer.write_frame(create_grey_frame(frame_index, (47, 63)), frame_index / 10)
        shutil.copy("finished.mp4", "killed.mp4")
    assert len(list(read_video("killed.mp4"))) >= 25

    browser_path = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    playback_script = """name => new Promise(done => {
        const video = Object.assign(document.createElement("video"), {src: name, muted: true});
        video.onerror = () => done(-1);
        video.onended = () => done(video.videoWidth && video.currentTime);
        video.playbackRate = 16;
        video.play();
    })"""
    Path("page.html").write_text("<p>")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert page.evaluate(playback_script, "finished.mp4") == pytest.approx(3)
        assert page.evaluate(playback_script, "killed.mp4") >= 2.4
