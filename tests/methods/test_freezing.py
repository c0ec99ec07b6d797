"""Exactly which tensors each step changes, BatchNorm's buffers included."""

import pytest

from attune.methods.encoder_adaptation import adapt_encoder
from attune.methods.head_refit import embed_source, refit_head
from attune.methods.source_training import train_on_source
from attune.methods.subgroup_finetuning import finetune_subgroup
from attune.models.network import export_weights
from tests.support import factories

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
pytestmark = pytest.mark.parametrize("preset", ["compact", "paper"])


def list_parameter_names(network, *parts):
    return {name for name, _ in network.named_parameters() if name.startswith(parts)}


def list_statistic_names(network):
    return {name for name, _ in network.named_buffers() if name.endswith(STATISTICS)}


def test_source_training_changes_all_but_scanner_correction(preset):
    network = factories.make_network(preset)
    before = export_weights(network)
    train_on_source(network, factories.make_random_samples(), factories.SCHEDULE, factories.CPU)
    assert factories.list_changed_tensors(network, before) == {
        name for name in before if ".scanner." not in name
    }


def test_encoder_adaptation_freezes_diagnosis_head(preset):
    network = factories.make_network(preset)
    before = export_weights(network)
    adapt_encoder(network, factories.make_random_samples(), factories.SCHEDULE, factories.CPU, alpha=0.5)
    expected = list_parameter_names(network, "encoder", "auxiliary") | list_statistic_names(network)
    assert factories.list_changed_tensors(network, before) == expected


def test_head_refit_changes_only_diagnosis_head(preset):
    network = factories.make_network(preset).train()
    before = export_weights(network)
    refit_head(
        network,
        embed_source(network, factories.make_random_samples(), factories.CPU),
        factories.SCHEDULE,
        factories.CPU,
        alpha=0.5,
    )
    assert factories.list_changed_tensors(network, before) == list_parameter_names(network, "diagnosis")


def test_subgroup_finetuning_freezes_statistics_and_auxiliary_head(preset):
    network = factories.make_network(preset)
    before = export_weights(network)
    finetune_subgroup(network, factories.make_random_samples(), factories.SCHEDULE, factories.CPU, alpha=0.01)
    assert factories.list_changed_tensors(network, before) == list_parameter_names(
        network, "encoder", "diagnosis"
    )
