"""Decode video files to frames with presentation times. PyAV is imported lazily, so images do not require it."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.io.high_bit_depth import normalize_percentiles
from sa_yolo.io.image_loading import UnreadableImageError

DEFAULT_FPS = 25.0

# The allowed container formats. Others, such as playlists, would make FFmpeg open further files or URLs.
_CONTAINERS = (
    "mov,matroska,avi,asf,flv,live_flv,ogg,mxf,dv,dhav,mpeg,mpegts,mpegvideo,"
    "h264,hevc,m4v,mjpeg,jpeg_pipe,mpjpeg,yuv4mpegpipe,ivf,gif"
)
_FILE_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
_DURATION_TOLERANCE_SECONDS = 0.5  # how much shorter than its declared duration a complete file may be
_MICROSECONDS_PER_SECOND = 1_000_000
_SEEK_TOLERANCE_SECONDS = 0.0006  # stored timestamps are rounded to milliseconds


class VideoFrame(NamedTuple):
    """One frame of a video or stream."""

    pixels: np.ndarray  # uint8 RGB (H, W, 3), in display orientation
    frame_index: int  # 0-based
    seconds: float  # since the first frame
    fps: float  # the declared average frame rate


class TimestampNormalizer:
    """Converts a video's timestamps to strictly increasing seconds that start at 0."""

    def __init__(self, fps: float) -> None:
        self._interval = 1 / fps
        self._offset: float | None = None
        self._latest_seconds = -self._interval

    def normalize_timestamp(self, timestamp: float | None) -> float:
        """Return the next frame's time. A missing or non-increasing `timestamp` advances it by one frame interval."""
        next_seconds = self._latest_seconds + self._interval
        if timestamp is None:
            self._latest_seconds = next_seconds
            return next_seconds
        # Timestamps restart in concatenated recordings.
        if self._offset is None or timestamp + self._offset <= self._latest_seconds:
            self._offset = next_seconds - timestamp
        self._latest_seconds = timestamp + self._offset
        return self._latest_seconds


class VideoDecoder:
    """Decodes the video stream of an open PyAV container, and continues after corrupt packets."""

    def __init__(self, container: Any, is_live: bool = False) -> None:
        self._av = import_av()
        self._container = container
        self._stream = container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            raise UnreadableImageError("holds no video that can be read")
        # Frame threading is faster than slice threading, but adds latency.
        self._stream.codec_context.thread_type = "SLICE" if is_live else "AUTO"
        self.fps = _get_fps(self._stream)
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._display_matrix: np.ndarray | None = None
        self._frame_count = 0
        self._error_count = 0
        self._end_seconds = 0.0  # the latest end time of a video or audio packet

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """Yield each PyAV frame with its time in seconds."""
        timeline = TimestampNormalizer(self.fps)
        for packet in self._iterate_packets():
            try:
                frames = self._stream.codec_context.decode(packet)
            except self._av.FFmpegError:
                self._count_error()
                continue
            for frame in frames:
                if not self._frame_count:
                    self._display_matrix = _read_display_matrix(frame)
                self._frame_count += 1
                yield frame, timeline.normalize_timestamp(self._get_timestamp(frame))

    def convert_to_rgb(self, frame: Any) -> np.ndarray:
        """Convert a PyAV frame to uint8 RGB (H, W, 3), with the display matrix applied."""
        try:
            pixels = self._reformat_frame(frame)
        except self._av.FFmpegError:
            raise UnreadableImageError(f"its kind of pixel, {frame.format.name}, cannot be read") from None
        if self._display_matrix is None:
            return np.ascontiguousarray(pixels)
        return _apply_display_matrix(pixels, self._display_matrix)

    def seek_frame(self, seconds: float) -> np.ndarray | None:
        """Return the frame at exactly `seconds`, or None if the file's timestamps are unreliable for seeking."""
        if not self._container.format.name.startswith(("mov", "matroska")):
            return None
        first_timestamp = next((self._get_timestamp(frame) for frame, _ in self), None)
        if first_timestamp is None:
            return None
        target_timestamp = first_timestamp + seconds
        with suppress(self._av.FFmpegError):
            self._container.seek(
                int((target_timestamp + _SEEK_TOLERANCE_SECONDS) / self._stream.time_base), stream=self._stream
            )
            for frame, _ in self:
                timestamp = self._get_timestamp(frame)
                if timestamp is None or timestamp > target_timestamp + _SEEK_TOLERANCE_SECONDS:
                    break
                if timestamp >= target_timestamp - _SEEK_TOLERANCE_SECONDS:
                    return self.convert_to_rgb(frame)
        return None

    def check_complete(self) -> None:
        """After decoding, raise UnreadableImageError if there were no frames or some were lost."""
        if not self._frame_count:
            raise UnreadableImageError("not a video that can be read")
        declared_seconds = self._get_declared_duration()
        if self._end_seconds + _DURATION_TOLERANCE_SECONDS + 1 / self.fps < declared_seconds:
            raise UnreadableImageError(
                f"the video is damaged: it stops after {self._end_seconds:.1f} of {declared_seconds:.1f} s"
            )
        if self._error_count:
            raise UnreadableImageError(f"the video is damaged: {self._error_count} part(s) of it could not be decoded")

    def _reformat_frame(self, frame: Any) -> np.ndarray:
        is_thermal = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
        if is_thermal:
            grey = normalize_percentiles(self._converter.reformat(frame, format="gray16le").to_ndarray())
            return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
        return self._converter.reformat(frame, format="rgb24").to_ndarray()

    def _iterate_packets(self) -> Iterator[Any]:
        """Yield the video stream's packets, and then None, which flushes the decoder."""
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                self._update_end_time(packet)
                if packet.stream.index != self._stream.index:
                    continue
                # A transport stream also flags the boundaries between concatenated recordings as corrupt.
                if packet.is_corrupt and self._container.format.name != "mpegts":
                    self._count_error()
                yield packet
        except self._av.FFmpegError:
            if not self._get_declared_duration():  # otherwise the duration check detects missing frames
                self._count_error()
        yield None

    def _count_error(self) -> None:
        if self._frame_count:  # a valid recording may start between two key frames
            self._error_count += 1

    def _update_end_time(self, packet: Any) -> None:
        # MP4 and AVI declare the video track's duration. The others declare that of their longest track.
        has_track_duration = self._container.format.name.startswith(("mov", "avi"))
        if has_track_duration and packet.stream.index != self._stream.index:
            return
        start_ticks = packet.dts if packet.pts is None else packet.pts
        if start_ticks is not None and packet.time_base:
            end_seconds = (start_ticks + (packet.duration or 0)) * float(packet.time_base)
            self._end_seconds = max(self._end_seconds, end_seconds)

    def _get_declared_duration(self) -> float:
        """Return the duration in seconds, or 0 if FFmpeg only estimates it for this container."""
        format_name = self._container.format.name
        tick_seconds = float(self._stream.time_base or 0)
        if format_name == "avi":
            return self._stream.frames * tick_seconds
        if format_name.startswith("mov"):
            return (self._stream.duration or 0) * tick_seconds
        if format_name.startswith(("matroska", "flv", "asf", "mxf")):
            return (self._container.duration or 0) / _MICROSECONDS_PER_SECOND
        return 0

    def _get_timestamp(self, frame: Any) -> float | None:
        # AVI stores only decoding timestamps, and FFmpeg often infers wrong presentation timestamps.
        ticks = frame.dts if self._container.format.name == "avi" else frame.pts
        if ticks is None or not self._stream.time_base:
            return None
        return ticks * float(self._stream.time_base)


def import_av() -> ModuleType:
    """Import PyAV, or raise UserError with installation instructions."""
    try:
        import av
    except ImportError:
        raise UserError("video needs the package av; install it with pip") from None
    return av


def read_video(path: str, start_index: int = 0) -> Generator[VideoFrame, None, None]:
    """Yield a video file's frames, from `start_index` on.

    Raises:
        UnreadableImageError: If the file is not a video or, after its decodable frames, if it is corrupt.

    Example:
        >>> [frame.seconds for frame in read_video("clip.mp4")]  # doctest: +SKIP
        [0.0, 0.04, 0.08]
    """
    with _open_file(path) as container:
        yield from read_container(container, start_index)


def read_frame(path: str, frame_index: int, seconds: float) -> np.ndarray:
    """Return the uint8 RGB (H, W, 3) frame for which `read_video` reported `frame_index` and `seconds`."""
    with _open_file(path) as container:
        pixels = VideoDecoder(container).seek_frame(seconds)
    if pixels is not None:
        return pixels
    with closing(read_video(path, frame_index)) as frames:
        for frame in frames:
            return frame.pixels
    raise UnreadableImageError(f"has no frame {frame_index}")


def read_container(container: Any, start_index: int = 0) -> Iterator[VideoFrame]:
    """Yield the frames of an open PyAV container, as `read_video` does for a file."""
    decoder = VideoDecoder(container)
    for frame_index, (frame, seconds) in enumerate(decoder):
        if frame_index >= start_index:
            yield VideoFrame(decoder.convert_to_rgb(frame), frame_index, seconds, decoder.fps)
    decoder.check_complete()


def estimate_frame_count(path: str) -> int | None:
    """Estimate a file's frame count without decoding it. Return None if it is not a video."""
    with suppress(UserError), _open_file(path) as container:
        stream = container.streams.best("video")
        if stream is not None and stream.codec_context is not None and stream.codec_context.width:
            return stream.frames or round((container.duration or 0) / _MICROSECONDS_PER_SECOND * _get_fps(stream))
    return None


def _open_file(path: str) -> Any:
    av = import_av()
    try:
        # Use an absolute path, so that a name with a colon is not parsed as a URL.
        return av.open(os.path.abspath(path), container_options=_FILE_OPTIONS)
    except OSError as error:
        raise UnreadableImageError(f"cannot be read ({error.strerror})") from None
    except (av.FFmpegError, ValueError):
        raise UnreadableImageError("not a video that can be read, or one whose recording was never finished") from None


def _get_fps(stream: Any) -> float:
    # An elementary stream has no container to declare an average rate, and FFmpeg substitutes a default.
    is_elementary_stream = stream.container.format.name in ("h264", "hevc", "m4v", "mpegvideo")
    declared_rate = stream.codec_context.framerate if is_elementary_stream else stream.average_rate
    return float(declared_rate or stream.guessed_rate or DEFAULT_FPS)


def _read_display_matrix(frame: Any) -> np.ndarray | None:
    """Return the 2x2 rotation or reflection from stored to displayed (x, y), which phones record."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(float)


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = cv2.transpose(pixels)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = cv2.flip(pixels, 1)
    if matrix[1, 1] < 0:
        pixels = cv2.flip(pixels, 0)
    return np.ascontiguousarray(pixels)
