"""Small networks and random samples for numerical tests."""

import numpy as np
import torch

from attune.bundle.serialization import Bundle
from attune.models.backbones.morphometry import MorphometryEncoder
from attune.models.network import export_weights
from attune.presets.network_factory import build_network
from attune.schema.manifest import Architecture, Manifest, Split, Task
from attune.schema.recipe import Recipe
from attune.schema.results import Calibration
from attune.training.dataset import LABEL_KEY, Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

RECIPE = Recipe(voxel_size=8)
TASKS = (Task(name="age", mean=50, scale=10), Task(name="sex", levels=("f", "m")))
CPU = Runtime(torch.device("cpu"))
SCHEDULE = Schedule(epochs=2, batch_size=4, learning_rate=1e-3)


def make_network(preset="compact", tasks=TASKS, class_count=3, *, attention=False, recipe=RECIPE):
    """Build a network with no zero weights, so that every parameter has a gradient."""
    network = build_network(
        Architecture(preset=preset, attention=attention), recipe, class_count, tasks, seed=0
    )
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
        if isinstance(network.encoder, MorphometryEncoder):  # its features are zero until it is fitted
            network.encoder.fit_input_statistics(
                [torch.from_numpy(make_random_samples(recipe=recipe).inputs[:, None])]
            )
    return network.eval()


def make_bundle(preset="compact", *, attention=False):
    """Build a bundle of an untrained network."""
    manifest = Manifest(
        architecture=Architecture(preset=preset, attention=attention),
        classes=("CN", "MCI", "AD"),
        tasks=TASKS,
        recipe=RECIPE,
        lineage=(),
        metrics={"balanced_accuracy": 0.25},
        learned=False,
        split=Split(seed=0, share=0.2, cutoffs=(0.2, 0.2, 0.2)),
        calibration=Calibration(temperature=1, offset=(0, 0, 0)),
        profile=None,
    )
    return Bundle(manifest, export_weights(make_network(preset, attention=attention)))


def make_random_samples(sample_count=12, recipe=RECIPE):
    rng = np.random.default_rng(0)
    indices = np.arange(sample_count)
    targets = {LABEL_KEY: indices % 3, "age": rng.uniform(20, 80, sample_count), "sex": indices % 2}
    volumes = rng.uniform(0, 1.5, (sample_count, *recipe.shape)).astype(np.float16)
    return Samples(volumes, indices, {k: values.astype(np.float32) for k, values in targets.items()}, indices)


def list_changed_tensors(module, previous_weights):
    weights = export_weights(module)
    return {name for name, array in weights.items() if not np.array_equal(array, previous_weights[name])}
