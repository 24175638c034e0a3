"""Read the latest frame from a network stream or a camera, and reconnect when the connection is lost."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from sa_yolo.io.image_loading import UnreadableImageError
from sa_yolo.io.video import DEFAULT_FPS, VideoDecoder, VideoFrame, import_av, read_container

RECONNECT_SECONDS = 300.0
_TIMEOUT_SECONDS = 10.0  # without data, after which a connection is considered lost
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 15.0
_OPTIONS = {"fpsprobesize": "0", "analyzeduration": "1000000"}  # short probing, for a fast start
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}  # UDP drops packets, and corrupt frames cause false positives
# These formats have no timestamps. FFmpeg synthesizes them at 25 fps.
_FORMATS_WITHOUT_TIMESTAMPS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
# Cameras declare a huge size for the first two, and the others declare the size of a playlist.
_LIVE_FORMATS_WITH_SIZE = ("mpjpeg", "flv", "hls", "dash", "sdp")


class ConnectionGap(NamedTuple):
    """An interval without frames, in stream seconds. It is emitted at its start, with `end` None, and at its end."""

    start: float
    end: float | None = None


class _ReceivedFrame(NamedTuple):
    convert_pixels: Callable[[], np.ndarray]  # called only for the frames that are not dropped
    seconds: float  # since the connection's first frame
    fps: float


class _PendingFrame(NamedTuple):
    received_frame: _ReceivedFrame
    frame_index: int
    seconds: float  # since the stream's first frame


_Connection = Generator[_ReceivedFrame, None, None]


def redact_address(address: int | str) -> str:
    """Return a stream's name for outputs: only scheme and host, because userinfo, path and query can hold secrets.

    Example:
        >>> redact_address("rtmp://admin:secret@10.0.0.7:1935/live/KEY?token=1")
        'rtmp://10.0.0.7:1935'
    """
    if isinstance(address, int):
        return f"camera {address}"
    scheme, _, rest = address.partition("://")
    authority = re.split(r"[/?#]", rest)[0]
    host = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", authority.rpartition("@")[2])
    # A later @ may end a password that contains a slash, in which case the apparent host is part of the userinfo.
    if host is None or "@" in rest[len(authority) :]:
        return f"{scheme}://stream"
    return f"{scheme}://{host[0]}"


def read_stream(
    address: int | str, reconnect_timeout: float = RECONNECT_SECONDS
) -> Iterator[VideoFrame | ConnectionGap]:
    """Yield a stream's frames and gaps. Frames that arrive while the consumer is busy are dropped, to bound latency.

    A URL that serves a recording of known length is read like a file: every frame, once.

    Args:
        address: A URL, or a camera index.
        reconnect_timeout: For how many seconds to retry after the connection is lost.

    Raises:
        UnreadableImageError: If the first connection fails, or reconnecting times out. Messages never contain the URL.
    """
    if isinstance(address, int):
        connect = partial(_iterate_camera_frames, address)
        first_connection = connect()
    else:
        connect = partial(_iterate_address_frames, address)
        container = _open_address(address)
        if _is_recording(container):
            with container:
                yield from read_container(container)
            return
        first_connection = _iterate_container_frames(container)
    with closing(_StreamReceiver(first_connection, connect, reconnect_timeout)) as receiver:
        yield from receiver


def read_key_frame(address: str, timeout: float) -> np.ndarray:
    """Connect to a stream, decode its next key frame as uint8 RGB (H, W, 3), and disconnect.

    Args:
        address: The stream's URL.
        timeout: Seconds to wait for the connection, and then for the key frame.

    Raises:
        UnreadableImageError: If there is no such frame. Messages never contain the URL.
    """
    with _open_address(address, timeout) as container:
        deadline = time.monotonic() + timeout
        decoder = VideoDecoder(container, is_live=True)
        for frame, _ in decoder:
            # Frames before the first key frame lack their references.
            if frame.key_frame and not frame.is_corrupt:
                return decoder.convert_to_rgb(frame)
            if time.monotonic() > deadline:
                break
    raise UnreadableImageError(f"the stream sent no key frame within {timeout:g} s")


class _StreamReceiver:
    """Receives frames on a background thread, and keeps only the latest for the consumer."""

    def __init__(
        self, first_connection: _Connection, connect: Callable[[], _Connection], reconnect_timeout: float
    ) -> None:
        self._connect = connect
        self._reconnect_timeout = reconnect_timeout
        self._events: deque[_PendingFrame | ConnectionGap | Exception] = deque()
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._frame_count = 0
        self._last_seconds = 0.0
        self._last_arrival_time = 0.0  # from time.monotonic
        self._thread = threading.Thread(target=self._run_receiver, args=(first_connection,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[VideoFrame | ConnectionGap]:
        while True:
            with self._condition:
                while not self._events:
                    self._condition.wait(0.2)  # Windows does not deliver Ctrl-C during a wait without a timeout
                event = self._events.popleft()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, ConnectionGap):
                yield event
            else:
                received_frame = event.received_frame
                yield VideoFrame(received_frame.convert_pixels(), event.frame_index, event.seconds, received_frame.fps)

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _run_receiver(self, first_connection: _Connection) -> None:
        try:
            if not self._receive_frames(first_connection):
                raise UnreadableImageError("the camera or stream cannot be opened, or sends no picture")
            while not self._stop_event.is_set():
                self._put_event(ConnectionGap(self._last_seconds))
                self._reconnect_with_backoff()
        except Exception as error:  # re-raised on the consumer's thread
            self._put_event(error)

    def _reconnect_with_backoff(self) -> None:
        """Retry with exponential backoff, until a connection has delivered frames and ended."""
        deadline = time.monotonic() + self._reconnect_timeout
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while time.monotonic() < deadline:
            if self._stop_event.wait(min(backoff_seconds, deadline - time.monotonic())):
                return
            with suppress(UnreadableImageError):
                if self._receive_frames(self._connect()):
                    return
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        raise UnreadableImageError(
            f"the stream ended or was lost, and did not come back within {self._reconnect_timeout:g} s"
        )

    def _receive_frames(self, connection: _Connection) -> bool:
        """Receive until the connection ends. Return whether it delivered any frame."""
        start = None
        with closing(connection):
            for received_frame in connection:
                if start is None:
                    start = self._end_gap() if self._frame_count else 0.0
                self._last_seconds = start + received_frame.seconds
                self._last_arrival_time = time.monotonic()
                self._put_event(_PendingFrame(received_frame, self._frame_count, self._last_seconds))
                self._frame_count += 1
                if self._stop_event.is_set():
                    break
        return start is not None

    def _end_gap(self) -> float:
        end = self._last_seconds + time.monotonic() - self._last_arrival_time
        self._put_event(ConnectionGap(self._last_seconds, end))
        return end

    def _put_event(self, event: _PendingFrame | ConnectionGap | Exception) -> None:
        with self._condition:
            if isinstance(event, _PendingFrame) and self._events and isinstance(self._events[-1], _PendingFrame):
                self._events.pop()
            self._events.append(event)
            self._condition.notify()


def _open_address(address: str, timeout: float | None = None) -> Any:
    av = import_av()
    scheme, _, rest = address.partition("://")
    scheme = scheme.lower()
    options = _OPTIONS | _RTSP_OPTIONS if scheme.startswith("rtsp") else _OPTIONS
    try:
        return av.open(f"{scheme}://{rest}", container_options=options, timeout=timeout or _TIMEOUT_SECONDS)
    except av.FFmpegError as error:  # its message contains the URL
        cause = "no answer" if isinstance(error, av.ExitError) else error.strerror
        raise UnreadableImageError(f"the stream cannot be opened ({cause})") from None


def _is_recording(container: Any) -> bool:
    """Return whether the container declares a duration or a size."""
    has_size = (container.size or 0) > 0 and container.format.name not in _LIVE_FORMATS_WITH_SIZE
    return has_size or bool(container.duration)


def _iterate_address_frames(address: str) -> _Connection:
    yield from _iterate_container_frames(_open_address(address))


def _iterate_container_frames(container: Any) -> _Connection:
    with container:
        decoder = VideoDecoder(container, is_live=True)
        has_timestamps = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS
        start_time = None
        for frame, seconds in decoder:
            start_time = start_time or time.monotonic()
            elapsed = seconds if has_timestamps else time.monotonic() - start_time
            yield _ReceivedFrame(partial(decoder.convert_to_rgb, frame), elapsed, decoder.fps)


def _iterate_camera_frames(camera_index: int) -> _Connection:
    """Use OpenCV, whose camera indices work the same way on every OS."""
    capture = cv2.VideoCapture(camera_index)
    try:
        reported_fps = capture.get(cv2.CAP_PROP_FPS)
        fps = reported_fps if reported_fps > 0 else DEFAULT_FPS
        start_time = None
        while True:
            has_frame, pixels = capture.read()
            if not has_frame:
                return
            start_time = start_time or time.monotonic()
            yield _ReceivedFrame(partial(cv2.cvtColor, pixels, cv2.COLOR_BGR2RGB), time.monotonic() - start_time, fps)
    finally:
        capture.release()
