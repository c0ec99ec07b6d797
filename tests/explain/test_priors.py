from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from attune.attribution.deep_shap import DeepShap
from attune.bundle.serialization import Bundle
from attune.errors import AttuneError
from attune.imaging.dataset.builder import open_cohort
from attune.methods import target_encoding
from attune.methods.prior_training import (
    compute_attention_targets,
    compute_class_priors,
    compute_similarity_loss,
    is_focal,
    train_with_priors,
)
from attune.presets.network_factory import build_network, restore_network
from attune.schema.manifest import Architecture
from attune.schema.settings import AdaptSettings, TrainSettings
from attune.training.dataset import LABEL_KEY
from attune.training.schedule import Schedule
from attune.workflows.adapt import adapt
from attune.workflows.evaluate import evaluate
from attune.workflows.prior_io import export_priors
from attune.workflows.train import train
from tests.support.factories import CPU

SHORT_TRAINING = TrainSettings(preset="compact", epochs=3, priors=True)


@pytest.fixture(scope="module")
def samples(model, source):
    return target_encoding.make_samples(source, classes=model.manifest.classes)


def test_class_prior_is_mean_shap_map_of_correct_predictions(model, samples):
    network, subset = restore_network(model.manifest, model.tensors), samples[np.arange(12)]
    labels = subset.labels
    labels[:3] = 1 - labels[:3]
    priors = compute_class_priors(
        network, replace(subset, targets={LABEL_KEY: labels.astype(np.float32)}), "ab", CPU
    )

    deep_shap = DeepShap(network, torch.tensor(model.tensors["reference.mean"]))
    activations = deep_shap.compute_activations(
        torch.tensor(np.stack([subset.inputs[row] for row in subset.rows]))[:, None].float()
    )
    correct = deep_shap.compute_logits(activations).argmax(1).numpy() == labels
    assert 0 < correct.sum() < len(subset)
    for k in range(2):
        selected = correct & (labels == k)
        expected = 8 * torch.nn.functional.avg_pool3d(
            deep_shap.compute_values(activations[selected])[:, k], 2
        ).mean(0)
        assert priors.scans[k] == selected.sum()
        torch.testing.assert_close(priors.maps[k], expected, atol=1e-6, rtol=1e-4)


def test_compute_class_priors_names_class_without_correct_prediction(model, samples):
    network = restore_network(model.manifest, model.tensors)
    network.diagnosis.bias.data[0] = 10
    with pytest.raises(AttuneError, match="no training scan of 'AD' correctly"):
        compute_class_priors(network, samples[np.arange(8)], model.manifest.classes, CPU)


def test_similarity_loss_uses_true_class_and_is_size_invariant():
    attention, priors, labels = torch.rand(2, 3, 2, 2, 2), torch.rand(3, 2, 2, 2), torch.tensor([2, 0])
    norms = (attention[0, 2] - priors[2]).norm() + (attention[1, 0] - priors[0]).norm()
    loss = compute_similarity_loss(attention, priors, labels)
    assert loss == pytest.approx(norms / 2 / 8**0.5)
    assert compute_similarity_loss(attention.tile(3, 3, 3), priors.tile(3, 3, 3), labels) == pytest.approx(
        loss
    )


def test_prior_weight_moves_attention_toward_priors(model, samples):
    priors, subset = torch.tensor(model.tensors["priors.maps"]), samples[np.arange(16)]
    volumes = torch.tensor(np.stack([subset.inputs[row] for row in subset.rows]))[:, None].float()
    distances = []
    for weight in (0, 30):
        network = build_network(
            Architecture(preset="compact", attention=True), model.manifest.recipe, 2, (), seed=0
        )
        train_with_priors(network, subset, Schedule(20, 16, 3e-3), CPU, priors=priors, weight=weight)
        attention = network.diagnosis.compute_maps(network.encoder(volumes))[0].detach()
        distances.append(
            compute_similarity_loss(
                attention, compute_attention_targets(priors, 16), torch.tensor(subset.labels)
            )
        )
    assert distances[1] < distances[0] / 2


def test_exported_prior_is_centered_on_lesion(run_cli, model_file, tmp_path):
    image = nib.load(run_cli("priors", model_file, "--out", tmp_path / "priors")["priors"]["AD"])
    center = apply_affine(image.affine, ndimage.center_of_mass(image.get_fdata().clip(0) ** 2))
    assert np.linalg.norm(center - (-36, -20, -10)) < 25
    assert sorted(path.name for path in model_file.parent.glob("priors.attune*")) == ["priors.attune"]


def test_interrupted_training_resumes_to_identical_model(source, tmp_path):
    stages = []

    def run_training(interrupt_stage=None):
        def record_stage(event):
            stages.append(event.stage)
            if event.stage == interrupt_stage and event.done > event.total / 2:
                raise KeyboardInterrupt

        stages.clear()
        return train(
            source, SHORT_TRAINING, replace(CPU, checkpoint=tmp_path / "checkpoint", progress=record_stage)
        )

    for stage in ("baseline", "priors", "train"):
        with pytest.raises(KeyboardInterrupt):
            run_training(stage)
    resumed = run_training()
    assert not {"baseline", "priors"} & set(stages)
    assert resumed.id == train(source, SHORT_TRAINING, CPU).id


def test_train_uses_priors_for_focal_disease_but_not_random_labels(source):
    assert train(source, TrainSettings(preset="compact", epochs=12)).manifest.priors
    labels = np.random.default_rng(0).permutation([prepared.scan.label for prepared in source.scans]).tolist()
    scans = [
        replace(p, scan=replace(p.scan, label=label)) for p, label in zip(source.scans, labels, strict=True)
    ]
    manifest = train(replace(source, scans=tuple(scans)), TrainSettings(preset="compact", epochs=12)).manifest
    assert (manifest.priors, manifest.architecture.attention) == (None, False)


def test_is_focal_rejects_empty_priors():
    assert not is_focal(torch.zeros(2, 10, 12, 10), 16)


def test_adapt_preserves_priors_and_atlas(model, source, study):
    site = open_cohort(study.directory / "site", model.manifest.recipe)
    adapted = Bundle.from_bytes(adapt(model, site, source, AdaptSettings(epochs=1)).to_bytes())
    assert [task.name for task in model.manifest.tasks] == ["age", "sex"]
    assert adapted.manifest.acceptance.accepted
    assert evaluate(adapted, site).metrics["balanced_accuracy"] > 0.75
    assert (adapted.manifest.priors, adapted.manifest.regions) == (
        model.manifest.priors,
        model.manifest.regions,
    )
    np.testing.assert_array_equal(adapted.tensors["priors.maps"], model.tensors["priors.maps"])


def test_export_priors_rejects_model_without_priors(model, tmp_path):
    with pytest.raises(AttuneError, match="no priors"):
        export_priors(model.with_manifest(priors=None), tmp_path / "priors")
