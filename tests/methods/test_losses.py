import numpy as np
import pytest
import torch
from scipy import special

from attune.methods import encoder_adaptation, head_refit, source_training, subgroup_finetuning
from attune.methods.losses import compute_auxiliary_loss, make_diagnosis_loss, make_proximal_penalty
from attune.schema.manifest import Task
from attune.training.dataset import LABEL_KEY, Batch, Samples
from attune.training.inference import iterate_batches
from tests.support import factories


def compute_cross_entropy(logits, labels):
    return -special.log_softmax(logits, 1)[np.arange(len(labels)), labels]


def compute_huber(errors):
    return np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5)


@pytest.mark.parametrize(("preset", "smoothing"), [("paper", 0), ("compact", 0.2)])
def test_diagnosis_loss_weights_each_class_equally(preset, smoothing):
    labels = np.array([0, 0, 0, 1, 2, 2])
    logits = np.random.default_rng(0).normal(size=(6, 3))
    samples = Samples(logits, np.arange(6), {LABEL_KEY: labels.astype(np.float32)}, np.arange(6))
    losses = (1 - smoothing) * compute_cross_entropy(logits, labels) - smoothing * special.log_softmax(
        logits, 1
    ).mean(1)
    actual = make_diagnosis_loss(factories.make_network(preset), samples)(
        torch.tensor(logits), Batch(None, {LABEL_KEY: torch.tensor(labels)})
    )
    assert float(actual) == pytest.approx(np.mean([losses[labels == k].mean() for k in range(3)]), rel=1e-5)


def test_auxiliary_loss_is_the_mean_over_tasks_with_missing_values_masked():
    network = factories.make_network(tasks=(*factories.TASKS, Task(name="weight", mean=70, scale=20)))
    outputs = np.random.default_rng(0).normal(size=(4, 4))
    age, sex, weight = (
        np.array([50.2, np.nan, 30, 71]),
        np.array([0, 1, np.nan, 1]),
        np.array([60, 75, 90, np.nan]),
    )
    targets = {"age": torch.tensor(age), "sex": torch.tensor(sex), "weight": torch.tensor(weight)}
    terms = [
        0.1 * compute_huber(50 + 10 * outputs[:, 0] - age)[[0, 2, 3]].mean(),
        compute_cross_entropy(outputs[[0, 1, 3], 1:3], [0, 1, 1]).mean(),
        compute_huber((70 + 20 * outputs[:, 3] - weight) / 20)[:3].mean(),
    ]
    actual = compute_auxiliary_loss(
        network, torch.tensor(outputs), {name: v.float() for name, v in targets.items()}
    )
    assert float(actual) == pytest.approx(np.mean(terms), rel=1e-5)


def test_auxiliary_loss_has_no_gradient_without_targets():
    outputs = torch.ones(2, 3, requires_grad=True)
    compute_auxiliary_loss(factories.make_network(), outputs, {"age": torch.full((2,), torch.nan)}).backward()
    assert torch.equal(outputs.grad, torch.zeros(2, 3))


def test_proximal_penalty_is_half_alpha_times_squared_distance():
    weights = [torch.ones(2), torch.ones(3)]
    penalty = make_proximal_penalty(weights, 0.5)
    weights[0] += 1
    weights[1] -= 2
    assert float(penalty()) == 0.5 / 2 * (2 * 1 + 3 * 4)


def capture_objective(monkeypatch, module, run):
    """Return the loss that `run` passes to `fit_module`, after adding 0.01 to every weight, and its batch."""
    captured = []
    monkeypatch.setattr(
        module,
        "fit_module",
        lambda network, _, loss, samples, *a, **k: captured.extend([network, loss, samples]),
    )
    run()
    network, loss, samples = captured
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.01
        batch = next(iterate_batches(samples, factories.CPU))
        return float(loss(batch)), batch


def compute_expected_penalty(*parts):
    return 0.5 / 2 * 0.01**2 * sum(parameter.numel() for part in parts for parameter in part.parameters())


@torch.no_grad()
def compute_loss_terms(network, features, batch):
    diagnosis = make_diagnosis_loss(network, factories.make_random_samples())(
        network.diagnosis(features), batch
    )
    return float(diagnosis), float(
        compute_auxiliary_loss(network, network.auxiliary(features), batch.targets)
    )


def test_source_training_adds_diagnosis_and_auxiliary_losses(monkeypatch):
    network = factories.make_network()
    actual, batch = capture_objective(
        monkeypatch,
        source_training,
        lambda: source_training.train_on_source(
            network, factories.make_random_samples(), factories.SCHEDULE, factories.CPU
        ),
    )
    diagnosis, auxiliary = compute_loss_terms(network, network.encoder.forward_blocks(batch.inputs), batch)
    assert actual == pytest.approx(diagnosis + 0.03 * auxiliary, rel=1e-5)


def test_encoder_adaptation_penalizes_only_encoder(monkeypatch):
    network = factories.make_network()
    actual, batch = capture_objective(
        monkeypatch,
        encoder_adaptation,
        lambda: encoder_adaptation.adapt_encoder(
            network,
            factories.make_random_samples(),
            factories.SCHEDULE,
            factories.CPU,
            alpha=0.5,
        ),
    )
    _, auxiliary = compute_loss_terms(network, network.encoder.forward_blocks(batch.inputs), batch)
    assert actual - auxiliary == pytest.approx(compute_expected_penalty(network.encoder), rel=1e-2)


def test_head_refit_penalizes_head(monkeypatch):
    network = factories.make_network()
    features = head_refit.embed_source(network, factories.make_random_samples(), factories.CPU)
    actual, batch = capture_objective(
        monkeypatch,
        head_refit,
        lambda: head_refit.refit_head(network, features, factories.SCHEDULE, factories.CPU, alpha=0.5),
    )
    diagnosis, _ = compute_loss_terms(network, batch.inputs, batch)
    assert actual - diagnosis == pytest.approx(compute_expected_penalty(network.diagnosis), rel=1e-3)


def test_subgroup_finetuning_penalizes_encoder_and_head(monkeypatch):
    network = factories.make_network()
    actual, batch = capture_objective(
        monkeypatch,
        subgroup_finetuning,
        lambda: subgroup_finetuning.finetune_subgroup(
            network, factories.make_random_samples(), factories.SCHEDULE, factories.CPU, alpha=0.5
        ),
    )
    diagnosis, _ = compute_loss_terms(network, network.encoder.forward_blocks(batch.inputs), batch)
    assert actual - diagnosis == pytest.approx(
        compute_expected_penalty(network.encoder, network.diagnosis), rel=1e-3
    )
