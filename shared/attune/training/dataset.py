"""Datasets of inputs and targets, and the loader that converts them to batches."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RowIndices = NDArray[np.intp]
# The key of the diagnosis in `targets`. It is empty so that no column name can collide with it.
LABEL_KEY = ""
# The key of a standardized regression target. Column names are stripped. All samples then have the label 0.
VALUE_KEY = " "
_PREFETCH_BATCH_COUNT = 4
# One stream per GPU, because the CUDA allocator reuses freed memory only on the stream that allocated it.
_get_copy_stream = cache(torch.cuda.Stream)


class ArraySource(Protocol):
    """A collection of arrays of one shape that are read one at a time."""

    def __getitem__(self, index: int, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    targets: dict[str, Tensor]


@dataclass(frozen=True)
class Samples:
    """A dataset that reads its inputs on demand.

    Attributes:
        inputs: Volumes or cached features.
        rows: The index in `inputs` of each sample.
        targets: For each target, one float per sample: a value, a category index, or NaN if it is missing.
        groups: For each sample, a number that identifies its participant.
    """

    inputs: ArraySource
    rows: RowIndices
    targets: Mapping[str, NDArray[np.float32]]
    groups: RowIndices

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.inputs[int(self.rows[0])].shape

    @property
    def labels(self) -> RowIndices:
        return self.targets[LABEL_KEY].astype(np.intp)

    @property
    def participant_count(self) -> int:
        return len(np.unique(self.groups))

    def __getitem__(self, selection: RowIndices | NDArray[np.bool_]) -> "Samples":
        targets = {name: values[selection] for name, values in self.targets.items()}
        return Samples(self.inputs, self.rows[selection], targets, self.groups[selection])

    def with_inputs(self, inputs: ArraySource) -> "Samples":
        """Return samples with the same targets, where `inputs[i]` is the input of sample `i`."""
        return replace(self, inputs=inputs, rows=np.arange(len(self)))

    def split_into_batches(self, batch_size: int) -> Sequence[RowIndices]:
        """Return the sample indices of consecutive batches."""
        starts = range(0, len(self), batch_size)
        return [np.arange(start, min(start + batch_size, len(self))) for start in starts]


def _stack_inputs(samples: Samples, indices: RowIndices, *, pin_memory: bool) -> Tensor:
    arrays = [samples.inputs[int(row)] for row in samples.rows[indices]]
    dtype = torch.float16 if arrays[0].dtype == np.float16 else torch.float32
    stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=pin_memory)
    np.stack(arrays, out=stacked.numpy())
    return stacked[:, None] if stacked.dim() == 4 else stacked


def _prefetch_inputs(
    samples: Samples, batches: Iterable[RowIndices], device: torch.device
) -> Iterator[tuple[RowIndices, Tensor]]:
    """Copy upcoming batches from disk to the GPU in threads, on a separate stream from the computation."""
    copy_stream, compute_stream = _get_copy_stream(device), torch.cuda.current_stream(device)

    def fetch_inputs(indices: RowIndices) -> tuple[RowIndices, Tensor]:
        with torch.cuda.stream(copy_stream):
            inputs = _stack_inputs(samples, indices, pin_memory=True).to(device)  # a blocking copy
        inputs.record_stream(compute_stream)
        return indices, inputs

    with ThreadPoolExecutor(_PREFETCH_BATCH_COUNT) as pool:
        queue: deque[Future[tuple[RowIndices, Tensor]]] = deque()
        for indices in batches:
            queue.append(pool.submit(fetch_inputs, indices))
            if len(queue) > _PREFETCH_BATCH_COUNT:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()


def load_batches(samples: Samples, batches: Iterable[RowIndices], device: torch.device) -> Iterator[Batch]:
    """Yield float32 batches on `device`. Volumes get a channel axis."""
    if device.type == "cuda":
        loaded = _prefetch_inputs(samples, batches, device)
    else:
        loaded = ((indices, _stack_inputs(samples, indices, pin_memory=False)) for indices in batches)
    for indices, inputs in loaded:
        targets = {
            name: torch.from_numpy(values[indices]).to(device, non_blocking=True)
            for name, values in samples.targets.items()
        }
        yield Batch(inputs.float(), targets)
