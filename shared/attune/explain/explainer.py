"""A scan's class probabilities or estimate with their SHAP and attention maps, on the model's grid."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from attune.attribution.cell_grid import CellGrid
from attune.attribution.deep_shap import DeepShap
from attune.bundle.serialization import Bundle
from attune.errors import DivergenceError
from attune.imaging.dataset.records import PreparedScan
from attune.imaging.preprocessing.pipeline import normalize_intensity
from attune.imaging.template import load_template
from attune.imaging.volume import Voxels
from attune.methods.calibration import compute_probabilities
from attune.methods.regression import compute_estimates
from attune.methods.target_encoding import load_input
from attune.models.attention import AttentionHead
from attune.models.backbones.morphometry import MorphometryEncoder
from attune.presets.network_factory import restore_network
from attune.schema.manifest import Manifest
from attune.training.runtime import Runtime

_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True)
class Explanation:
    """The explanation of one scan.

    Attributes:
        scan: The explained scan.
        outputs: Its class probabilities under a uniform class prior, or a regression model's one estimate.
        background_outputs: The same for the reference brain.
        shap: (outputs, X, Y, Z), per mL. A map integrates to the change, from the reference brain to this scan,
            in the estimate, or in the class's log probability minus the mean log probability of all classes.
        attention: (outputs, X, Y, Z) in [0, 1], or None if the model has no attention.
    """

    scan: PreparedScan
    outputs: NDArray[np.float64]
    background_outputs: NDArray[np.float64]
    shap: Voxels
    attention: Voxels | None

    @property
    def maps(self) -> dict[str, Voxels]:
        return {"shap": self.shap} | ({} if self.attention is None else {"attention": self.attention})


def get_output_names(manifest: Manifest) -> tuple[str, ...]:
    """Return the name of each map of an explanation: the classes, or the regression target."""
    return (manifest.target.name,) if manifest.target else manifest.classes


class Explainer:
    """Explains scans with one network. For a bundle with scanners or subgroups, use one for each routed model."""

    def __init__(self, model: Bundle, runtime: Runtime) -> None:
        self._device, self._manifest = runtime.device, model.manifest
        self._network = runtime.move_to_device(restore_network(model.manifest, model.tensors))
        mean_brain = model.tensors.get("reference.mean")
        if mean_brain is None:
            recipe = model.manifest.recipe
            mean_brain = normalize_intensity(load_template(recipe), recipe)
        # This encoder's background is the template, whose logits are arbitrary. At the offset, all classes
        # are equally probable, and an estimate is the source's mean.
        offset = torch.tensor(model.manifest.calibration.offset, device=self._device)
        is_linear = (
            isinstance(self._network.encoder, MorphometryEncoder)
            and not model.manifest.architecture.attention
        )
        self._deep_shap = DeepShap(
            self._network, offset.new_tensor(mean_brain), offset if is_linear else None
        )

    def explain_scan(self, scan: PreparedScan) -> Explanation:
        """Raises `DivergenceError` if the logits or the SHAP values are not finite."""
        deep_shap, recipe, calibration = self._deep_shap, self._manifest.recipe, self._manifest.calibration
        volume = torch.tensor(
            load_input(scan, self._network.preset_name), dtype=torch.float32, device=self._device
        )
        activations = deep_shap.compute_activations(volume[None, None])
        logits = torch.stack([deep_shap.compute_logits(activations)[0], deep_shap.expected_logits])
        shap = deep_shap.cell_grid.distribute_maps(deep_shap.compute_values(activations)[0])
        if not (logits.isfinite().all() and shap.isfinite().all()):
            raise DivergenceError("The model gives scores that are not finite. Train or adapt it again.")
        shap *= 1000 / recipe.voxel_size**3 / calibration.temperature
        attention, head, encoder = None, self._network.diagnosis, self._network.encoder
        if isinstance(head, AttentionHead):
            with torch.no_grad():
                cells = head.compute_maps(deep_shap.remaining_blocks(activations))[0][0]
            cell_grid = CellGrid(recipe.shape, encoder.window, encoder.stride)
            attention = cell_grid.interpolate_maps(cells).cpu().numpy()
        if target := self._manifest.target:
            outputs = compute_estimates(logits.cpu().numpy(), calibration, target)[:, :1]
            shap *= target.scale
        else:
            outputs = compute_probabilities(logits.cpu().numpy(), calibration)
        return Explanation(scan, outputs[0], outputs[1], shap.cpu().numpy(), attention)


def make_file_labels(names: Iterable[str]) -> list[str]:
    """Convert user-defined names to file name parts that are portable, and distinct ignoring case."""
    labels: dict[str, str] = {}
    for name in names:
        label = stem = re.sub(r"[^A-Za-z0-9_-]", "", name)[:_MAX_LABEL_LENGTH] or "x"
        occurrence = 1
        while label.casefold() in labels:
            occurrence += 1
            label = f"{stem}+{occurrence}"
        labels[label.casefold()] = label
    return list(labels.values())
