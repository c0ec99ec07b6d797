"""The CUDA code paths, compared with the CPU. Run with `make test-cuda`.

Tests that need nilearn, SimpleITK or shap import them on use, and are skipped without them.
"""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import attune
from attune.errors import DeviceError, DeviceOutOfMemoryError
from attune.methods.registry import TRAINERS
from attune.methods.source_training import train_on_source
from attune.models.layers.space_to_depth import PooledConvBlock
from attune.presets.registry import get_preset
from attune.schema.preset_name import BUILTIN_PRESET_NAMES
from attune.training import checkpoint
from attune.training.dataset import LABEL_KEY, load_batches
from attune.training.inference import run_inference
from attune.training.rng import seed_rng
from attune.training.runtime import create_runtime
from attune.utils.device import resolve_device
from tests.models.test_space_to_depth import run_forward_backward
from tests.support.factories import CPU, SCHEDULE, make_network, make_random_samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def _enable_cudnn_benchmark(monkeypatch):
    """Select kernels as the commands do."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture
def runtime():
    return create_runtime("cuda")


@pytest.fixture(params=["bfloat16", "float16"])
def precision(request, runtime, monkeypatch):
    """Run a test in the GPU's own precision, and in that of a GPU without bfloat16."""
    if request.param == "float16":
        monkeypatch.setattr("attune.training.runtime._MIN_BFLOAT16_CAPABILITY", (99, 0))
        assert runtime.dtype == torch.float16


def require_modules(*names):
    for name in names:
        pytest.importorskip(name)


def require_preset_modules(preset):
    if preset == "morphometry":
        require_modules("nilearn")  # contains the MNI template


@pytest.fixture(scope="module")
def study(request):
    require_modules("nilearn", "SimpleITK", "shap")
    return request.getfixturevalue("trained_study")


@pytest.fixture(scope="module")
def separable_source(study, tmp_path_factory):
    """A source whose patients lack one hemisphere. `paper` and `unet` need many epochs for a subtle effect."""
    source, directory, scans = study.cohorts["source"], tmp_path_factory.mktemp("separable"), []
    for index, scan in enumerate(source.scans):
        volume = scan.load_volume().copy()
        volume[: len(volume) // 2] *= scan.scan.label == study.model.manifest.classes[0]
        np.save(path := directory / f"{index}.npy", volume)
        scans.append(replace(scan, volume_path=path))
    return replace(source, scans=tuple(scans))


def test_resolve_device_selects_existing_gpu_only():
    assert resolve_device("auto") == resolve_device("cuda:0") == torch.device("cuda:0")
    with pytest.raises(DeviceError, match="GPU count"):
        resolve_device(f"cuda:{torch.cuda.device_count()}")


def test_seed_rng_seeds_gpu_generator(runtime):
    with seed_rng(5, runtime.device):
        actual = torch.rand(3, device=runtime.device)
    generator = torch.Generator(runtime.device).manual_seed(5)
    assert torch.equal(actual, torch.rand(3, device=runtime.device, generator=generator))


@pytest.mark.parametrize("preset", BUILTIN_PRESET_NAMES)
def test_outputs_match_cpu(preset, runtime, precision):
    require_preset_modules(preset)
    expected = run_inference(make_network(preset), make_random_samples(), CPU)
    actual = run_inference(runtime.move_to_device(make_network(preset)), make_random_samples(), runtime)
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.parametrize("preset", BUILTIN_PRESET_NAMES)
def test_preset_learns_separable_classes(preset, runtime, precision):
    require_preset_modules(preset)
    samples = make_random_samples(128)
    labels = np.arange(len(samples)) // 2 % 2
    samples.inputs[labels == 1, : samples.shape[0] // 2] = 0
    samples = replace(samples, targets={LABEL_KEY: labels.astype(np.float32)})
    network = runtime.move_to_device(make_network(preset, tasks=(), class_count=2))
    train = TRAINERS[get_preset(preset).trainer]
    train(network, samples[np.arange(96)], replace(SCHEDULE, epochs=12, batch_size=8), runtime)
    logits = run_inference(network, samples[np.arange(96, 128)], runtime)
    assert np.mean(logits.argmax(1) == labels[96:]) > 0.9


def test_training_resumes_from_checkpoint_and_preserves_gpu_rng(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_FACTOR", 0)
    state, events = torch.cuda.get_rng_state(runtime.device), []

    def interrupt_once(event):
        events.append(event.done)
        if events == [1, 2, 3, 4]:
            raise KeyboardInterrupt

    def train_network():
        resumable = replace(runtime, checkpoint=tmp_path / "checkpoint", progress=interrupt_once)
        train_on_source(
            runtime.move_to_device(make_network("paper")), make_random_samples(), SCHEDULE, resumable
        )

    with pytest.raises(KeyboardInterrupt):
        train_network()
    train_network()
    assert events[4:7] == [4, 5, 6]
    assert torch.equal(torch.cuda.get_rng_state(runtime.device), state)


@pytest.mark.parametrize("training", [True, False])
def test_folded_block_is_as_accurate_as_plain_block(training, runtime, precision):
    torch.manual_seed(0)
    block, volumes = PooledConvBlock(8, 16).train(training), torch.rand(2, 8, 25, 30, 21)
    expected = run_forward_backward(copy.deepcopy(block).double(), PooledConvBlock.forward, volumes.double())

    def compute_relative_errors(forward):
        gpu_block = runtime.move_to_device(copy.deepcopy(block))
        actual = run_forward_backward(gpu_block, runtime.autocast()(forward), volumes.to(runtime.device))
        pairs = zip([*actual[:2], *actual[2]], [*expected[:2], *expected[2]], strict=True)
        with torch.no_grad():
            return np.array([float((value.cpu() - exact).norm() / exact.norm()) for value, exact in pairs])

    plain_errors = compute_relative_errors(PooledConvBlock.forward)
    np.testing.assert_array_less(
        compute_relative_errors(PooledConvBlock.forward_folded), 1.5 * plain_errors + 0.005
    )


def test_prefetched_batches_are_complete_and_ordered_while_gpu_is_busy(runtime):
    samples, matrix, volumes = make_random_samples(40), torch.rand(4096, 4096, device=runtime.device), []
    for batch in load_batches(samples, samples.split_into_batches(2), runtime.device):
        matrix @ matrix
        volumes.append(batch.inputs[:, 0])
    np.testing.assert_array_equal(torch.cat(volumes).cpu(), samples.inputs)


def test_batch_larger_than_gpu_memory_is_trained_in_micro_batches(runtime):
    recipe = attune.Recipe(voxel_size=2)
    samples = replace(make_random_samples(8), inputs=torch.rand(8, *recipe.shape).half().numpy())
    network = runtime.move_to_device(make_network("unet", recipe=recipe))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.5e9 / torch.cuda.mem_get_info()[1])
    try:
        losses = train_on_source(network, samples, replace(SCHEDULE, batch_size=8), runtime)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert network.encoder.recompute_activations
    assert np.isfinite(losses).all()


def test_failed_gpu_allocation_raises_out_of_memory_error(runtime):
    with pytest.raises(DeviceOutOfMemoryError):
        run_inference(lambda volumes: volumes.new_empty(2**40), make_random_samples(), runtime)


def test_adaptation_matches_cpu(study, precision):
    site, source, test = (study.cohorts[name] for name in ("north", "source", "north-test"))
    expected, actual = (
        attune.predict(
            attune.adapt(study.model, site, source, device=device), test, device=device
        ).probabilities
        for device in ("cpu", "cuda")
    )
    assert np.abs(actual - expected).mean() < 0.05


def test_default_preset_trains_adapts_and_predicts_as_on_cpu(study, precision, tmp_path):
    site, source, test = (study.cohorts[name] for name in ("north", "source", "north-test"))
    probabilities = {}
    for device in ("cpu", "cuda"):
        base = attune.train(source, device=device)
        adapted = attune.adapt(base, site, source, device=device)
        probabilities[device] = [
            attune.predict(model, cohort, device=device).probabilities
            for model, cohort in ((base, source), (adapted, test))
        ]
    for actual, expected in zip(probabilities["cuda"], probabilities["cpu"], strict=True):
        assert expected[:, 1].std() > 0.1
        np.testing.assert_allclose(actual, expected, atol=0.05)
    attune.explain_scans(adapted, site.subset([0]), tmp_path / "explained", device="cuda")
    assert list(tmp_path.glob("explained/**/*.nii.gz"))


@pytest.mark.parametrize("preset", [n for n in BUILTIN_PRESET_NAMES if get_preset(n).trainer == "gradient"])
def test_preset_trains_with_priors_adapts_and_explains(preset, separable_source, study, precision, tmp_path):
    site = study.cohorts["north"]
    settings = attune.TrainSettings(preset=preset, epochs=8, learning_rate=1e-3, priors=True)
    model = attune.train(separable_source, settings, checkpoint=tmp_path / "training")
    adapted = attune.adapt(model, site, separable_source, force=True, checkpoint=tmp_path / "adapting")
    np.testing.assert_allclose(attune.predict(adapted, site).probabilities.sum(1), 1)
    attune.explain_scans(adapted, site.subset([0]), tmp_path / "explained")
    assert list(tmp_path.glob("explained/**/*.nii.gz"))


def test_raw_scan_preprocessing_matches_cpu(real_data):
    require_modules("nilearn", "SimpleITK")
    from attune.imaging.io.reader import open_image, read_voxels
    from attune.imaging.preprocessing.pipeline import run_pipeline
    from attune.imaging.volume import compute_dice

    head = read_voxels(open_image(real_data / "heads" / "IXI533-Guys-1066-T1.nii.gz"))[0]
    expected, actual = (
        run_pipeline(head, attune.Recipe(voxel_size=2), preprocessed=False, device=device)[1]
        for device in ("cpu", "cuda")
    )
    assert compute_dice(actual > 0, expected > 0) > 0.99


def test_gpu_memory_metric_includes_allocated_tensor(tmp_path):
    require_modules("prometheus_client")
    from attune.service.prometheus import _StateCollector

    tensor = torch.empty(2**28, device="cuda")
    values = {metric.name: metric.samples[0].value for metric in _StateCollector(tmp_path, list).collect()}
    assert values["attune_gpu_memory_bytes"] >= tensor.nbytes
