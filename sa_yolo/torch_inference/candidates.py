"""Selects the candidates above a threshold on the device, and copies only those to the host."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sa_yolo.inference.engine import Candidates, PendingCandidates
from sa_yolo.torch_inference.graphs import DEVICE_LOCK

_INITIAL_ROW_COUNT = 256
_END_MARKER = -1.0  # the score in the rows after an input's last candidate


@lru_cache(maxsize=64)
def get_threshold_tensor(min_score: float, device: torch.device) -> Tensor:
    """Return `min_score` as a graph input, so that a new threshold needs no capture."""
    return torch.tensor(min_score, dtype=torch.float32).to(device)


def compact_candidates(boxes: Tensor, scores: Tensor, min_score: Tensor, coefficients: Tensor | None = None) -> Tensor:
    """Return a float32 table (candidates + 1, batch, 4 + classes + coefficients). It can be captured in a CUDA graph.

    Each input's candidates with a score of at least `min_score` come first, and end markers follow. Unlike a top-k,
    this keeps their order, which breaks ties in NMS, and the number of rows to download is not part of the graph.
    """
    batch_size, candidate_count, _ = scores.shape
    scores = scores.float()
    columns = [boxes.float(), scores] if coefficients is None else [boxes.float(), scores, coefficients.float()]
    rows = functional.pad(torch.cat(columns, 2), (0, 0, 0, 1), value=_END_MARKER)
    running_counts = (scores >= min_score).any(2).cumsum(1)
    ranks = torch.arange(1, candidate_count + 2, device=scores.device).repeat(batch_size, 1)
    indices = torch.searchsorted(running_counts, ranks)
    return rows.transpose(0, 1).gather(0, indices.T[..., None].expand(-1, -1, rows.shape[2]))


def compact_outputs(outputs: Sequence[Tensor], min_score: Tensor) -> list[Tensor]:
    """Return the candidate table of a network's `outputs` and, for a model with masks, the prototypes."""
    boxes, scores, *mask_outputs = outputs
    if not mask_outputs:
        return [compact_candidates(boxes, scores, min_score)]
    coefficients, prototypes = mask_outputs
    return [compact_candidates(boxes, scores, min_score, coefficients), prototypes.float()]


class CandidateDownloader:
    """Copies the first rows of a table. If an input has more candidates, it reads them too, and raises `row_count`."""

    def __init__(self) -> None:
        self.row_count = _INITIAL_ROW_COUNT

    def start_download(self, table: Tensor, input_count: int, prototypes: Tensor | None = None) -> PendingCandidates:
        """Enqueue the copy for the first `input_count` inputs. Later work on this stream may overwrite the tensors.

        `prototypes` is required if and only if `table` has coefficients.
        """
        buffer = _start_copy(table[: self.row_count])
        prototype_buffer = None if prototypes is None else _start_copy(prototypes[:input_count])
        backup = table.clone()
        event = torch.cuda.current_stream(table.device).record_event() if table.is_cuda else None

        def wait_for_candidates() -> list[Candidates]:
            if event is not None:
                event.synchronize()
            rows = buffer.numpy()[:, :input_count]
            counts = _count_candidates(rows)
            if max(counts) == len(rows):  # no end marker
                with DEVICE_LOCK:
                    rows = backup.cpu().numpy()[:, :input_count]
                counts = _count_candidates(rows)
                self.row_count = max(self.row_count, 2 * max(counts))
            tables = [rows[:count, index] for index, count in enumerate(counts)]
            if prototype_buffer is None:
                return [(table[:, :4].copy(), table[:, 4:].copy()) for table in tables]
            scores_end = rows.shape[2] - prototype_buffer.shape[3]
            return [
                (table[:, :4].copy(), table[:, 4:scores_end].copy(), table[:, scores_end:].copy(), input_prototypes)
                for table, input_prototypes in zip(tables, prototype_buffer.numpy(), strict=True)
            ]

        return wait_for_candidates


def _start_copy(source: Tensor) -> Tensor:
    """Return a host buffer that holds `source` once the current stream has reached this point."""
    buffer = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
    return buffer.copy_(source, non_blocking=True)


def _count_candidates(rows: np.ndarray) -> list[int]:
    return (rows[..., 4] != _END_MARKER).sum(0).tolist()
