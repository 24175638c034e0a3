"""The ONNX Runtime and OpenVINO runtimes, on the CPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.metadata import METADATA_KEY, ModelMetadata, create_invalid_model_error, parse_metadata
from sa_yolo.inference.engine import Candidates, HostEngine
from sa_yolo.system.offline import import_offline
from sa_yolo.system.process import count_usable_cores, describe_cpu, get_thread_limit
from sa_yolo.system.threads import RUNTIME_STARTUP_LOCK, serialize_first_call

INPUT_NAME = "frames"
EMBEDDED_OUTPUT_PREFIX = "network/"  # of the network's outputs inside an end-to-end graph
_MAX_STREAM_COUNT = 8

Session = Callable[[np.ndarray], Sequence[np.ndarray]]
Shape = tuple[int, ...]


def list_output_names(metadata: ModelMetadata) -> list[str]:
    """Return the names of the network's outputs, in the order of `Candidates`."""
    return ["boxes", "scores", "coefficients", "prototypes"] if metadata.has_masks else ["boxes", "scores"]


class _ExportRuntime(ABC):
    """A single image uses all cores. Several run in parallel inference streams, which is about 25% faster."""

    metadata: ModelMetadata
    description: str
    overlaps_batches = True

    def __init__(self, callers_per_stream: int) -> None:
        self._core_count = count_usable_cores()
        self._is_limited = get_thread_limit() is not None
        self.stream_count = min(self._core_count, _MAX_STREAM_COUNT)
        self._pool = ThreadPoolExecutor(callers_per_stream * self.stream_count)
        self._lock = threading.Lock()
        self._sessions: dict[tuple[int, Shape | None], Session] = {}
        self._last_batch_count = 1
        self._first_shape: Shape | None = None

    @property
    def batch_size(self) -> int:
        return self._model_batch_size * 2 * self.stream_count

    @property
    def engine(self) -> HostEngine:
        return HostEngine(self)

    @property
    def device_line(self) -> str:
        return f"Using {self.description}."

    @property
    def _model_batch_size(self) -> int:
        return self.metadata.export["batch"] or 1

    def __call__(self, inputs: np.ndarray) -> Candidates:
        """Accept any number of images. For a fixed batch size, split them into batches and zero-pad the last."""
        count = len(inputs)
        padding_count = -count % self._model_batch_size
        if padding_count:
            inputs = np.pad(inputs, [(0, padding_count), (0, 0), (0, 0), (0, 0)])
        batches = np.split(inputs, len(inputs) // self._model_batch_size)
        session = self._get_session(batches)
        results = self._pool.map(session, batches) if len(batches) > 1 else [session(batches[0])]
        return tuple(np.concatenate(parts)[:count] for parts in zip(*results, strict=True))

    def _get_session(self, batches: list[np.ndarray]) -> Session:
        with self._lock:
            # A single batch after larger ones is the remainder of a directory, and does not justify a new session.
            is_single = len(batches) == 1 and self._last_batch_count == 1
            self._last_batch_count = len(batches)
            stream_count = 1 if is_single else self.stream_count

            # A static shape is up to 12% faster, but needs its own session, so only the first shape gets one.
            if self._first_shape is None:
                self._first_shape = batches[0].shape
            shape = self._first_shape if batches[0].shape == self._first_shape else None

            if (stream_count, shape) not in self._sessions:
                with RUNTIME_STARTUP_LOCK:
                    self._sessions[stream_count, shape] = serialize_first_call(self._open_session(stream_count, shape))
            return self._sessions[stream_count, shape]

    def _format_description(self, library: str, precision: str) -> str:
        attention = (
            "SimAMWS in standard operators" if self.metadata.spec.get("attention") == "simamws" else "no SimAMWS"
        )
        return f"{library} on the CPU ({describe_cpu(self._core_count)}), {precision}, {attention}"

    @abstractmethod
    def _open_session(self, stream_count: int, shape: Shape | None) -> Session:
        """Create a session for `stream_count` concurrent callers, and for batches of `shape`, or any shape if None."""


class OnnxRuntime(_ExportRuntime):
    """Runs an .onnx export. Of an end-to-end export it runs only the network, so every option of `predict` applies."""

    def __init__(self, path: Path) -> None:
        super().__init__(callers_per_stream=1)
        self._path = path.absolute()
        self._model: Path | bytes = self._path
        with RUNTIME_STARTUP_LOCK:
            self._library = import_offline("onnxruntime")
            options = self._library.SessionOptions()
            options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1  # this session only provides the metadata, and never runs
            session = self._create_session(options)
            self.metadata = parse_metadata(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, ""), path)
            if self.metadata.export.get("end_to_end"):
                self._model = self._extract_network()
                session = self._create_session(options)
            self._input_shape = session.get_inputs()[0].shape  # a dynamic dimension appears as its name
        self.description = self._format_description(
            f"ONNX Runtime {self._library.__version__}", self.metadata.export["numbers"]
        )

    def _extract_network(self) -> bytes:
        onnx = import_offline("onnx")
        output_names = [EMBEDDED_OUTPUT_PREFIX + name for name in list_output_names(self.metadata)]
        return onnx.utils.Extractor(onnx.load(self._path)).extract_model([INPUT_NAME], output_names).SerializeToString()

    def _open_session(self, stream_count: int, shape: Shape | None) -> Session:
        options = self._library.SessionOptions()
        if shape is not None:
            for name, size in zip(self._input_shape, shape, strict=True):
                if isinstance(name, str):
                    options.add_free_dimension_override_by_name(name, size)
        # The default is one thread per physical core. Each caller also computes, alongside the shared pool.
        if stream_count > 1 or self._is_limited:
            options.intra_op_num_threads = self._core_count - stream_count + 1
        # Idle threads would otherwise spin while the next image is decoded.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = self._create_session(options)
        return lambda inputs: session.run(None, {INPUT_NAME: inputs})

    def _create_session(self, options: Any) -> Any:
        options.log_severity_level = 4
        try:
            return self._library.InferenceSession(self._model, options, providers=["CPUExecutionProvider"])
        except Exception:  # its errors share no narrower base
            raise create_invalid_model_error(self._path) from None


class OpenVinoRuntime(_ExportRuntime):
    """Runs an .xml export and the .bin beside it."""

    def __init__(self, path: Path) -> None:
        # OpenVINO runs each stream on its own thread, and each should have its next request queued.
        super().__init__(callers_per_stream=2)
        with RUNTIME_STARTUP_LOCK:
            library = import_offline("openvino")
            self._core = library.Core()
            try:
                self._model = self._core.read_model(path)
                self.metadata = parse_metadata(self._model.get_rt_info(METADATA_KEY).astype(str), path)
            except RuntimeError:
                raise create_invalid_model_error(path) from None
            float_type = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        precision = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}.get(float_type, float_type)
        if self.metadata.export["numbers"] == "int8":
            precision = f"int8 and {precision}"
        self.description = self._format_description(f"OpenVINO {library.__version__.partition('-')[0]}", precision)

    def _open_session(self, stream_count: int, shape: Shape | None) -> Session:
        model = self._model.clone()
        if shape is not None:
            model.reshape(shape)
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if stream_count > 1:
            # A stream that is pinned to a core would wait there for the thread that decodes the next image.
            settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(stream_count), "ENABLE_CPU_PINNING": False}
        if self._is_limited:
            # With pinning, two thread-limited processes would both use the first cores.
            settings |= {"INFERENCE_NUM_THREADS": self._core_count, "ENABLE_CPU_PINNING": False}
        compiled = self._core.compile_model(model, "CPU", settings)

        def run_inference(inputs: np.ndarray) -> Sequence[np.ndarray]:
            request = compiled.create_infer_request()  # one for each call, so that threads can share a detector
            return request.infer([inputs], share_inputs=True).to_tuple()

        return run_inference
