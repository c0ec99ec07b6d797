"""The `unet` preset on a coarse grid, with a synthetic Models Genesis file."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from attune.bundle.serialization import Bundle
from attune.errors import AttuneError
from attune.models.backbones.genesis_weights import load_genesis_weights
from attune.models.backbones.unet import UNetEncoder
from attune.presets.registry import get_preset_recipe


@pytest.fixture(scope="module")
def genesis(tmp_path_factory):
    """Return the file, and the layers that it was saved from."""
    torch.manual_seed(0)
    layers, state = [], {"module.up_tr256.up_conv.weight": torch.zeros(1)}
    for inputs, width in pairwise([1, 64, 128, 256, 512]):
        layers += [nn.MaxPool3d(2)] * bool(layers)
        for index, (before, after) in enumerate(pairwise([inputs, width // 2, width])):
            pair = nn.ModuleDict(
                {"conv1": nn.Conv3d(before, after, 3, padding=1), "bn1": nn.BatchNorm3d(after)}
            )
            pair["bn1"].running_mean.normal_(0, 0.1)
            pair["bn1"].running_var.uniform_(0.2, 0.5)
            state |= pair.state_dict(prefix=f"module.down_tr{width}.ops.{index}.")
            layers += [*pair.values(), nn.ReLU()]
    path = tmp_path_factory.mktemp("genesis") / "Genesis_Chest_CT.pt"
    torch.save({"epoch": 1, "state_dict": state}, path)
    return path, nn.Sequential(*layers).eval()


@torch.no_grad()
def test_encoder_reproduces_genesis_network(genesis):
    path, original = genesis
    encoder, volumes = UNetEncoder(get_preset_recipe("unet", 16)).eval(), torch.rand(1, 1, 8, 8, 8)
    load_genesis_weights(encoder, path)
    assert original(volumes).max() > 0.1
    torch.testing.assert_close(encoder(volumes), original(volumes), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": Path("x")}, "plain tensors"),
        ([1], "no finite tensor"),
        ({}, "no finite tensor down_tr64"),
    ],
)
def test_load_genesis_weights_rejects_other_files(tmp_path, content, message):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(AttuneError, match=message):
        load_genesis_weights(UNetEncoder(get_preset_recipe("unet", 16)), tmp_path / "other.pt")


def test_unet_trains_from_genesis_and_writes_attention_maps(run_cli, genesis, study, tmp_path):
    rows = (study.directory / "test/participants.tsv").read_text().splitlines()
    scans = [f"{row}\t{next((study.directory / 'test' / row.split()[0]).rglob('*.gz'))}" for row in rows[1:9]]
    (table := tmp_path / "few.tsv").write_text("\n".join([f"{rows[0]}\tpath", *scans]))
    options = [
        "--preset",
        "unet",
        "--voxel-size",
        12,
        "--epochs",
        1,
        "--genesis",
        genesis[0],
        "--preprocessed",
    ]
    assert run_cli("train", table, "--out", tmp_path / "unet.attune", *options)["attention"]
    trained = Bundle.load(tmp_path / "unet.attune").tensors["encoder.blocks.0.0.weight"]
    assert 0 < np.abs(trained - genesis[1][0].weight.detach().numpy()).max() < 1e-3
    run_cli(
        "explain",
        tmp_path / "unet.attune",
        next(study.directory.rglob("*_T1w.nii.gz")),
        "--out",
        tmp_path / "why",
        "--preprocessed",
    )
    assert len(list(tmp_path.glob("why/*/*_attention.nii.gz"))) == 4
    assert not (tmp_path / "why/regions.csv").exists()
