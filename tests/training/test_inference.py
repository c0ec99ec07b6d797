import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from attune.errors import DeviceOutOfMemoryError
from attune.training import inference
from tests.support.factories import CPU, make_network, make_random_samples


def test_iterate_batches_yields_nothing_for_no_samples():
    assert list(inference.iterate_batches(make_random_samples()[np.arange(0)], CPU)) == []


def test_run_inference_preserves_order_and_frees_batch_outputs(monkeypatch):
    monkeypatch.setitem(inference._MAX_BATCH_VALUES, "cpu", 1)
    samples, references, live_counts = make_random_samples(), [], []

    def get_corner_values(volumes):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(values := volumes[:, 0, 0, 0, :3].numpy().copy()))
        return torch.from_numpy(values)

    outputs = inference.run_inference(get_corner_values, samples, CPU)
    np.testing.assert_array_equal(outputs, samples.inputs[:, 0, 0, :3])
    assert max(live_counts) <= 2


def test_run_inference_reports_progress_up_to_last_scan():
    events = []
    runtime = replace(CPU, progress=events.append)
    inference.run_inference(make_network(), make_random_samples(), runtime, "predict")
    assert (events[-1].done, events[-1].total) == (12, 12)


@pytest.mark.parametrize("function", [inference.run_inference, inference.cache_features])
def test_failed_allocation_raises_out_of_memory_error(function):
    with pytest.raises(DeviceOutOfMemoryError):
        function(lambda volumes: volumes.new_empty(2**60), make_random_samples(), CPU)


def test_run_inference_propagates_other_runtime_errors():
    with pytest.raises(RuntimeError, match="invalid for input"):
        inference.run_inference(lambda volumes: volumes.view(7), make_random_samples(), CPU)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs procfs")
@pytest.mark.parametrize("use_override", [False, True])
def test_cache_features_maps_unlinked_file_in_private_cache_directory(use_override, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path / "default"))
    directory, samples = tmp_path / ("override" if use_override else "default"), make_random_samples()
    runtime = replace(CPU, cache_directory=directory if use_override else None)
    features = inference.cache_features(lambda volumes: volumes[:, 0], samples, runtime)
    np.testing.assert_array_equal(features.inputs, samples.inputs)
    assert f"{directory}/" in Path("/proc/self/maps").read_text()
    assert directory.stat().st_mode & 0o777 == 0o700
    assert not list(directory.iterdir())


def test_parallel_inference_matches_serial_and_restores_thread_count(monkeypatch):
    monkeypatch.setitem(inference._MAX_BATCH_VALUES, "cpu", 1)
    samples, events, barrier, thread_count = (
        make_random_samples(),
        [],
        threading.Barrier(2),
        torch.get_num_threads(),
    )

    def get_corner_values(volumes):
        barrier.wait(60)  # passes only if two batches are evaluated at once
        assert (torch.is_grad_enabled(), torch.get_num_threads()) == (False, 1)
        return volumes[:, 0, 0, 0, :3]

    torch.set_num_threads(2)
    try:
        runtime = replace(CPU, progress=events.append)
        outputs = inference.run_inference(get_corner_values, samples, runtime, "predict", parallel=True)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_array_equal(outputs, samples.inputs[:, 0, 0, :3])
    assert [event.done for event in events] == list(range(1, 13))
