"""The JSON sidecar of each image in a derivative: its recipe, quality metrics and transform."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from attune.imaging.result import PreprocessingResult
from attune.schema.recipe import Recipe
from attune.schema.record import Record


class Provenance(Record):
    recipe: Recipe
    # Hash of the image's voxels. The record does not apply to an image that was edited afterward.
    voxels: str
    outcome: PreprocessingResult


class Sidecar(BaseModel):
    SkullStripped: bool = True
    # `attune.cohort.scanners` reads this key.
    AttuneScanner: str | None = None
    Attune: Provenance


def get_sidecar_path(image_path: Path) -> Path:
    return image_path.with_name(image_path.name.removesuffix(".gz")).with_suffix(".json")


def read_provenance(image_path: Path, voxel_digest: str) -> Provenance | None:
    """Return the sidecar's record, or None unless `preprocess` wrote an image with `voxel_digest`."""
    try:
        provenance = Sidecar.model_validate_json(get_sidecar_path(image_path).read_bytes()).Attune
    except (OSError, ValidationError):
        return None
    return provenance if provenance.voxels == voxel_digest else None
