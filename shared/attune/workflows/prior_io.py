"""Export of a model's class priors as NIfTI images."""

from pathlib import Path

import torch

from attune.attribution.cell_grid import CellGrid
from attune.bundle.serialization import Bundle
from attune.errors import ModelError
from attune.explain.explainer import make_file_labels
from attune.imaging.dataset.resampling import make_mni_image
from attune.presets.network_factory import restore_network
from attune.utils.atomic_io import create_directory_atomically


def export_priors(model: Bundle, output_directory: Path) -> dict[str, Path]:
    """Write each class's prior as NIfTI in MNI space, in logits per milliliter. Returns the paths by class."""
    manifest, recipe = model.manifest, model.manifest.recipe
    if manifest.priors is None or "priors.maps" not in model.tensors:
        raise ModelError("This model has no priors. Train one with `attune train --priors`.")
    encoder = restore_network(manifest, model.tensors).encoder
    maps = CellGrid(recipe.shape, encoder.window, encoder.stride).distribute_maps(
        torch.tensor(model.tensors["priors.maps"])
    )
    names = [f"space-MNI_label-{label}_prior.nii.gz" for label in make_file_labels(manifest.classes)]
    with create_directory_atomically(output_directory) as staged:
        for name, volume in zip(names, maps * (1000 / recipe.voxel_size**3), strict=True):
            make_mni_image(volume.numpy(), recipe).to_filename(staged / name)
    return {label: output_directory / name for label, name in zip(manifest.classes, names, strict=True)}
