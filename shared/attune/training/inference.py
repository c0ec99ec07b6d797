"""Batched evaluation without gradients. The working memory does not grow with the dataset."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attune.progress import ProgressEvent
from attune.training.dataset import Batch, RowIndices, Samples, load_batches
from attune.training.runtime import Runtime
from attune.utils.atomic_io import get_cache_directory
from attune.utils.device import translate_out_of_memory
from attune.utils.parallel import map_in_parallel

T = TypeVar("T")
# Input values per batch, by device type. Small batches stay in a CPU's cache.
_MAX_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**24}


def _split_samples(samples: Samples, runtime: Runtime) -> Sequence[RowIndices]:
    if not len(samples):
        return []
    return samples.split_into_batches(
        max(1, _MAX_BATCH_VALUES[runtime.device.type] // math.prod(samples.shape))
    )


def _report_progress(
    results: Iterable[T], batches: Sequence[RowIndices], runtime: Runtime, stage: str | None
) -> Iterator[T]:
    for result, indices in zip(results, batches, strict=True):
        yield result
        if stage:
            runtime.progress(ProgressEvent(stage, int(indices[-1]) + 1, int(batches[-1][-1]) + 1))


def iterate_batches(samples: Samples, runtime: Runtime, stage: str | None = None) -> Iterator[Batch]:
    """Yield the samples in order. Progress is reported if `stage` is given."""
    batches = _split_samples(samples, runtime)
    return _report_progress(load_batches(samples, batches, runtime.device), batches, runtime, stage)


@contextmanager
def map_batches(
    function: Callable[[Tensor, RowIndices], T],
    samples: Samples,
    runtime: Runtime,
    stage: str | None = None,
    *,
    parallel: bool,
) -> Iterator[Iterator[T]]:
    """Yield an iterator over `function(inputs, indices)` for each batch, in order and without gradients.

    With `parallel`, each CPU core takes its own batches, so `function` must be thread-safe. Dividing each
    operation among the cores, as torch does, gains little if the operations are small.
    """
    batches, evaluate = _split_samples(samples, runtime), torch.no_grad()(function)

    def evaluate_batches(own_batches: Sequence[RowIndices]) -> Iterator[T]:
        for batch, indices in zip(
            load_batches(samples, own_batches, runtime.device), own_batches, strict=True
        ):
            yield evaluate(batch.inputs, indices)

    core_count = torch.get_num_threads() if parallel and runtime.device.type == "cpu" else 1
    with (
        map_in_parallel(
            lambda indices: next(evaluate_batches([indices])), batches, core_count=core_count, uses_torch=True
        )
        if min(core_count, len(batches)) > 1
        else nullcontext(evaluate_batches(batches))
    ) as results:
        yield _report_progress(results, batches, runtime, stage)


def _evaluate_inputs(
    function: Callable[[Tensor], Tensor], inputs: Tensor, runtime: Runtime
) -> NDArray[np.float32]:
    with torch.no_grad(), runtime.autocast():
        return function(inputs).float().cpu().numpy()


@translate_out_of_memory()
def run_inference(
    function: Callable[[Tensor], Tensor],
    samples: Samples,
    runtime: Runtime,
    stage: str | None = None,
    *,
    parallel: bool = False,
) -> NDArray[np.float32]:
    """Apply `function` to all samples, and return its outputs in one array. For small outputs such as logits.

    `map_batches` describes `parallel`.
    """
    # Each batch's output is copied and freed at once. Retained outputs would fragment the heap.
    with map_batches(
        lambda inputs, _: _evaluate_inputs(function, inputs, runtime),
        samples,
        runtime,
        stage,
        parallel=parallel,
    ) as results:
        rows = chain.from_iterable(results)
        first_row = next(rows)
        outputs = np.empty((len(samples), *first_row.shape), np.float32)
        for index, row in enumerate(chain([first_row], rows)):
            outputs[index] = row
    return outputs


@translate_out_of_memory()
def cache_features(
    function: Callable[[Tensor], Tensor], samples: Samples, runtime: Runtime, stage: str | None = None
) -> Samples:
    """Apply `function` to all samples, and return samples that read its outputs from an unlinked file.

    The file is in the private cache directory, because the system's temporary directory can be in RAM. It
    has no name, so it is freed with the samples, even if the process is killed.
    """
    with tempfile.TemporaryFile(dir=get_cache_directory(runtime.cache_directory)) as file:
        for batch in iterate_batches(samples, runtime, stage):
            outputs = _evaluate_inputs(function, batch.inputs, runtime)
            file.write(outputs.tobytes())
        file.flush()
        features = np.memmap(file, np.float32, "r", shape=(len(samples), *outputs.shape[1:]))
    return samples.with_inputs(np.asarray(features))
