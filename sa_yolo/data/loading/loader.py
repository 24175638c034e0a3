"""The batch loader for training and evaluation, which prefetches across epoch boundaries."""

import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import batched, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sa_yolo.data.loading.dataset import (
    DetectionBatch,
    EpochSampler,
    EvaluationDataset,
    TrainingDataset,
    collate_targets,
)
from sa_yolo.data.loading.workers import WorkerPool

_PREFETCH_BATCHES_PER_WORKER = 2

BatchKeys = tuple[Hashable, ...]  # the dataset keys of one batch's samples


class _PendingBatch(NamedTuple):
    buffer: Tensor
    future: Future[tuple[int, Any]]


class BatchLoader:
    """Yields the same batches for any `num_workers`. Subclasses define their order.

    Every batch owns its memory. Pinned memory comes from torch's caching host allocator, which reuses a block only
    after its tensors are freed and the asynchronous copies from it are complete. It is allocated in the consumer's
    thread, so no other thread calls CUDA.

    Args:
        dataset: Maps a key to an index and a sample.
        batch_size: The maximum number of samples in a batch.
        num_workers: The number of workers. With 0, batches are built in the consumer's thread.
        pin_memory: Whether the tensors of a batch are in pinned memory.
    """

    def __init__(
        self, dataset: TrainingDataset | EvaluationDataset, batch_size: int, num_workers: int, pin_memory: bool
    ) -> None:
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self._task = partial(_build_batch, dataset)
        self._buffer_size = batch_size * dataset.max_image_bytes
        self._pool: WorkerPool | None = None
        self._pending: dict[BatchKeys, _PendingBatch] = {}

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[DetectionBatch]:
        if self.num_workers and not self._pending:
            self._prefetch(self._list_batches())
        return self._generate_batches()

    def close(self) -> None:
        """Stop the workers. Iterating again starts new ones."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
        self._pending.clear()

    def _list_batches(self) -> list[BatchKeys]:
        """Return the batches of the current epoch."""
        raise NotImplementedError

    def _predict_next_batches(self) -> list[BatchKeys]:
        """Return the expected batches of the next epoch. A wrong prediction only wastes work."""
        raise NotImplementedError

    def _generate_batches(self) -> Iterator[DetectionBatch]:
        # The order is read at the first `next`, because Lightning can call `set_epoch` after `iter`.
        batches = self._list_batches()
        if not self.num_workers:
            for keys in batches:
                buffer = self._allocate_buffer()
                yield self._wrap_batch(buffer, *self._task(keys, buffer.numpy()))
            return
        schedule = batches + self._predict_next_batches()
        for index, keys in enumerate(batches):
            pending = self._pending.pop(keys, None) or self._submit_batch(keys)
            self._prefetch(schedule, index + 1)
            yield self._wrap_batch(pending.buffer, *pending.future.result())

    def _prefetch(self, schedule: Sequence[BatchKeys], start: int = 0) -> None:
        """Make the pending batches equal to the window of `schedule` that begins at `start`."""
        window = schedule[start : start + _PREFETCH_BATCHES_PER_WORKER * self.num_workers]
        for keys in self._pending.keys() - window:
            self._pending.pop(keys).future.cancel()
        for keys in window:
            if keys not in self._pending:
                self._pending[keys] = self._submit_batch(keys)

    def _submit_batch(self, keys: BatchKeys) -> _PendingBatch:
        if self._pool is None:
            self._pool = WorkerPool(self._task, min(self.num_workers, len(self)), self._buffer_size)
        buffer = self._allocate_buffer()
        return _PendingBatch(buffer, self._pool.submit(keys, buffer.numpy()))

    def _allocate_buffer(self) -> Tensor:
        return torch.empty(self._buffer_size, dtype=torch.uint8, device="cpu", pin_memory=self.pin_memory)

    def _wrap_batch(self, buffer: Tensor, byte_count: int, result: tuple[Any, ...]) -> DetectionBatch:
        shape, *arrays = result
        targets = [torch.from_numpy(array) for array in arrays]
        if self.pin_memory:
            targets = [target.pin_memory() for target in targets]
        return DetectionBatch(buffer[:byte_count].view(shape).permute(0, 3, 1, 2), *targets)


class TrainingLoader(BatchLoader):
    """Batches in the order of `sampler`. With `max_batch_count`, an epoch ends after that many."""

    def __init__(
        self,
        dataset: TrainingDataset,
        sampler: EpochSampler,
        batch_size: int,
        num_workers: int = 0,
        pin_memory: bool = False,
        max_batch_count: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, num_workers, pin_memory)
        self.sampler = sampler
        self._max_batch_count = max_batch_count

    def __len__(self) -> int:
        batch_count = math.ceil(len(self.sampler) / self.batch_size)
        return min(batch_count, self._max_batch_count or batch_count)

    def _list_batches(self) -> list[BatchKeys]:
        return self._list_epoch_batches(self.sampler.epoch)

    def _predict_next_batches(self) -> list[BatchKeys]:
        # Class weights depend on the validation that follows this epoch.
        return [] if self.sampler.compute_weights else self._list_epoch_batches(self.sampler.epoch + 1)

    def _list_epoch_batches(self, epoch: int) -> list[BatchKeys]:
        return list(islice(batched(self.sampler.list_keys(epoch), self.batch_size), len(self)))


class EvaluationLoader(BatchLoader):
    """The same `batches` of dataset indices in every epoch."""

    def __init__(
        self,
        dataset: EvaluationDataset,
        batches: Sequence[Sequence[int]],
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        super().__init__(dataset, max(map(len, batches), default=0), num_workers, pin_memory)
        self._batches: list[BatchKeys] = [tuple(indices) for indices in batches]

    def __len__(self) -> int:
        return len(self._batches)

    def _list_batches(self) -> list[BatchKeys]:
        return self._batches

    def _predict_next_batches(self) -> list[BatchKeys]:
        return self._batches


def _build_batch(dataset: Any, keys: BatchKeys, buffer: np.ndarray) -> tuple[int, tuple[Any, ...]]:
    """Write the images to `buffer`. Return their size in bytes, and their shape with the other fields of the batch."""
    items = [dataset[key] for key in keys]
    images = [sample.pixels for _, sample in items]
    shape = (len(images), *images[0].shape)
    byte_count = math.prod(shape)
    np.stack(images, out=buffer[:byte_count].reshape(shape))
    return byte_count, (shape, *collate_targets(items, dataset.has_masks))
