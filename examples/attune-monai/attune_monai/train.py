"""Train the example's DenseNet in plain PyTorch, to stand in for weights that you already have.

python -m attune_monai.train DATA WEIGHTS CLASS CLASS [--epochs N]
"""

import argparse

import numpy as np
import torch
from torch.nn import functional as F

import attune
from attune.imaging.dataset.records import PreparedCohort
from attune_monai import PRESET, build_densenet

BATCH_SIZE = 8


def train_densenet(cohort: PreparedCohort, classes: list[str], epochs: int) -> torch.nn.Module:
    volumes = torch.tensor(np.stack([item.load_volume() for item in cohort.scans]), dtype=torch.float32)[
        :, None
    ]
    labels = torch.tensor([classes.index(item.scan.label) for item in cohort.scans])
    torch.manual_seed(0)
    network = build_densenet(len(classes))
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(network(volumes[rows]), labels[rows]).backward()
            optimizer.step()
        scheduler.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("weights")
    parser.add_argument("classes", nargs="+")
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    cohort = attune.open_cohort(arguments.data, PRESET.recipe).select_labeled()
    network = train_densenet(cohort, arguments.classes, arguments.epochs)
    torch.save({"epochs": arguments.epochs, "state_dict": network.state_dict()}, arguments.weights)


if __name__ == "__main__":
    main()
