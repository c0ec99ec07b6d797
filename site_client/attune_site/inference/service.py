"""The rules of the commands that apply a site's model to scans."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune_site.config import SiteConfig, load_site_config
from attune_site.inference.drift_monitor import DRIFT_ADVICE, DriftMonitor
from attune_site.model_registry import ModelRegistry
from attune_site.privacy.tombstones import Tombstones, load_tombstones
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune.imaging.dataset.records import PreparedCohort
    from attune.workflows.predict import Predictions


@dataclass(frozen=True)
class InferenceInputs:
    model: Bundle
    data: Path
    options: DataOptions
    device: str


def resolve_own_data(config: SiteConfig, options: DataOptions) -> tuple[Path, DataOptions]:
    """Return the site's own data and its configured options, overridden by those set in `options`."""
    return config.data, config.data_options.replace(**options.model_dump(exclude_defaults=True))


def resolve_data_options(
    home: SiteDirectory, config: SiteConfig, model_id: str | None, data: Path, options: DataOptions
) -> DataOptions:
    """Return `options` with defaults that prepare `data` like the scans that the model was adapted on.

    The config's other options describe the site's own table and layout, so they apply to its own data only.
    """
    if data.resolve() == config.data.resolve():
        return resolve_own_data(config, options)[1]
    record = ModelRegistry(home).load_index().find_record(model_id)
    source = (record and record.scan_options) or config
    return options.replace(
        preprocessed=options.preprocessed or source.preprocessed, series=options.series or source.series
    )


def resolve_inference_inputs(
    home: SiteDirectory,
    data: Path | None,
    options: DataOptions,
    *,
    reference: str | None = None,
    device: str | None = None,
) -> InferenceInputs:
    """Complete a command's arguments from the site's config and model registry.

    Args:
        home: The site's state directory.
        data: The scans. Default: the site's own data.
        options: The options given on the command line.
        reference: A model's name or id. Default: the default model.
        device: Default: the config's `device`.

    Returns:
        The model, data, options and device to use.

    Raises:
        StateError: No model is active.
        ArgumentError: The site has no such model.
        ConfigError: The config file cannot be read.
    """
    config, registry = load_site_config(home), ModelRegistry(home)
    model = registry.load_active_model(reference)
    data = data or config.data
    options = resolve_data_options(home, config, model.id, data, options)
    return InferenceInputs(model, data, options, device or config.device)


def monitor_drift(
    home: SiteDirectory,
    model: Bundle,
    cohort: "PreparedCohort",
    predictions: "Predictions",
    tombstones: Tombstones | None = None,
) -> str | None:
    """Record scans that an active model has scored. Returns advice for the operator if they have drifted.

    A worker process passes `tombstones`, because loading them reads the site's keys.
    """
    if model.id not in {record.id for record in ModelRegistry(home).load_index().active_records}:
        return None
    results = DriftMonitor(home).record_scans(model, cohort, predictions, tombstones or load_tombstones(home))
    return DRIFT_ADVICE if any(result.detected for result in results.values()) else None
