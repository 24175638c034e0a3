"""Write browser-compatible H.264 video with a variable frame rate."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from sa_yolo.io.video import import_av

_TICKS_PER_SECOND = 90_000
_CONTAINER_OPTIONS = {
    # Fragments are playable once written, so a killed process loses 0.5 s. Closing produces a regular MP4.
    "movflags": "hybrid_fragmented+delay_moov+frag_keyframe",
    "frag_duration": "500000",
    "flush_packets": "1",
}
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "23"}
_BT601 = 6  # FFmpeg's code for the colour matrix that OpenCV uses. Players would assume another for HD.
_KEY_FRAME_SECONDS = 4  # bounds how much a player must decode when it seeks


class VideoWriter:
    """Writes one MP4 file. Every write error is raised as OSError.

    Args:
        path: The output file.
        width: The video's width. Frames of another size are resized.
        height: The video's height.
        fps: The nominal frame rate. It sets only the last frame's duration and the key frame interval.

    Example:
        >>> with closing(VideoWriter(Path("out.mp4"), 640, 480, 25)) as writer:  # doctest: +SKIP
        ...     writer.write_frame(pixels, seconds=0.0)
    """

    def __init__(self, path: Path, width: int, height: int, fps: float) -> None:
        self._av = import_av()
        self._path = path
        self._size = (width, height)
        self._frame_ticks = max(1, round(_TICKS_PER_SECOND / fps))
        self._last_tick = -1
        with self._convert_to_os_error():
            self._container = self._av.open(str(path.absolute()), "w", "mp4", container_options=_CONTAINER_OPTIONS)
            rate = Fraction(_TICKS_PER_SECOND, self._frame_ticks)
            self._stream = self._container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        codec = self._stream.codec_context
        # Browsers play only 4:2:0 chroma subsampling, which requires even dimensions.
        codec.width = width + width % 2
        codec.height = height + height % 2
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _BT601
        codec.gop_size = max(1, round(fps * _KEY_FRAME_SECONDS))
        codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._stream.time_base = Fraction(1, _TICKS_PER_SECOND)

    def write_frame(self, pixels: np.ndarray, seconds: float) -> None:
        """Append a uint8 RGB (H, W, 3) frame with the presentation time `seconds`."""
        width, height = self._size
        if pixels.shape[:2] != (height, width):
            pixels = cv2.resize(pixels, self._size)
        if width % 2 or height % 2:
            pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)  # several times as fast as FFmpeg's conversion
        frame = self._av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        self._last_tick = max(round(seconds * _TICKS_PER_SECOND), self._last_tick + 1)
        frame.pts = self._last_tick
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        with self._convert_to_os_error():
            self._encode_frame(frame)

    def close(self) -> None:
        with self._convert_to_os_error():
            try:
                self._encode_frame(None)
            except self._av.FFmpegError:
                self.abort()
                raise
            self._container.close()

    def abort(self) -> None:
        """Close the file after an error, without flushing the encoder."""
        with suppress(self._av.FFmpegError):
            self._container.close()

    def _encode_frame(self, frame: object) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks
            self._container.mux(packet)

    @contextmanager
    def _convert_to_os_error(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise OSError(error.errno or errno.EIO, error.strerror, str(self._path)) from None
