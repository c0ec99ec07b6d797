"""SHAP maps for display. A color has the same meaning and strength in every scan, whatever the prediction."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from attune.explain.explainer import Explanation
from attune.imaging.volume import Voxels
from attune.schema.manifest import Manifest

# The values per mL at which the colors saturate: in log odds, and in standard deviations of a regression target.
_LOG_ODDS_SCALE, _TARGET_SCALE = 0.1, 0.02
_SMOOTHING_MM = 4.0


@dataclass(frozen=True)
class ColorLegend:
    """What positive and negative values stand for, and the value per mL, in `unit`, at which colors saturate."""

    positive: str
    negative: str
    scale: float
    unit: str

    @property
    def text(self) -> str:
        return (
            f"Red to yellow: toward {self.positive}. Blue: toward {self.negative}. "
            f"Colors saturate at {self.scale:.2g} {self.unit} per mL."
        )


@dataclass(frozen=True)
class Evidence:
    """The evidence in one scan for one class against the control class, or for a higher estimate.

    Attributes:
        output_index: The index of that class, or 0 for a regression model.
        legend: The meaning and the unit of `values`.
        values: (X, Y, Z) on the model's grid, per mL.
        levels: `values` smoothed and divided by `legend.scale`.
    """

    output_index: int
    legend: ColorLegend
    values: Voxels
    levels: Voxels


def compute_evidence(explanation: Explanation, manifest: Manifest, max_count: int = 1) -> list[Evidence]:
    """Return the evidence for the most probable classes other than the control class, or for the estimate.

    If the model has no control class, its first class takes that role.
    """

    def make_evidence(index: int, legend: ColorLegend, values: Voxels) -> Evidence:
        smoothed = ndimage.gaussian_filter(values, _SMOOTHING_MM / manifest.recipe.voxel_size)
        return Evidence(index, legend, values, smoothed / np.float32(legend.scale))

    shap, classes = explanation.shap, manifest.classes
    if target := manifest.target:
        unit = "years" if target.name == "age" else f"units of {target.name}"
        legend = ColorLegend(
            f"higher {target.name}", f"lower {target.name}", _TARGET_SCALE * target.scale, unit
        )
        return [make_evidence(0, legend, shap[0])]
    control_index = classes.index(manifest.get_control_class() or classes[0])
    indices = [
        index for index in np.argsort(-explanation.outputs, stable=True).tolist() if index != control_index
    ]
    return [
        make_evidence(
            index,
            ColorLegend(classes[index], classes[control_index], _LOG_ODDS_SCALE, "log odds"),
            shap[index] - shap[control_index],
        )
        for index in indices[:max_count]
    ]
