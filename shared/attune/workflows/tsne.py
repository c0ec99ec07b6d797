"""t-SNE of a source and its sites under one or more models, before and after adaptation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle
from attune.errors import DataError
from attune.explain.embedding import NEIGHBOR_COUNT, compute_tsne, compute_weighted_features
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.target_encoding import make_samples
from attune.presets.network_factory import restore_network
from attune.reports.tsne import TsneView, write_tsne_page
from attune.schema.manifest import Task
from attune.training.runtime import Runtime
from attune.workflows.adapt import adapt

# More points would overlap in the plot.
_MAX_SCANS_PER_COHORT = 200


@dataclass(frozen=True)
class TsneCohorts:
    """Cohorts with one model's recipe. No site is named `source`. Site diagnoses only color the points."""

    source: PreparedCohort
    sites: Mapping[str, PreparedCohort]


def _sample_scans(cohort: PreparedCohort, seed: int) -> PreparedCohort:
    return cohort.subset(
        np.sort(np.random.default_rng(seed).permutation(len(cohort))[:_MAX_SCANS_PER_COHORT])
    )


def _get_category(label: str | None, target: Task | None) -> str | None:
    """Return the class, or on which side of the source's mean the value of a regression target lies."""
    if label is None or target is None:
        return label
    try:
        return f"{target.name} {'<' if float(label) < target.mean else '≥'} {target.mean:g}"
    except ValueError:
        return None


def _compute_views(
    model_name: str,
    model: Bundle,
    cohorts: TsneCohorts,
    runtime: Runtime,
    *,
    include_adapted: bool,
    seed: int,
) -> Iterator[TsneView]:
    sampled = {
        name: _sample_scans(c, seed) for name, c in {"source": cohorts.source, **cohorts.sites}.items()
    }
    scans = [prepared for cohort in sampled.values() for prepared in cohort.scans]
    if len(scans) <= NEIGHBOR_COUNT:
        raise DataError(f"t-SNE needs more than {NEIGHBOR_COUNT} scans in total, got {len(scans)}.")
    participants = [prepared.split_group for prepared in scans]
    categories: dict[str, list[str | None]] = {
        "site": [name for name, cohort in sampled.items() for _ in cohort.scans],
        "class": [_get_category(prepared.scan.label, model.manifest.target) for prepared in scans],
    }

    def compute_features(bundle: Bundle, name: str) -> NDArray[np.float32]:
        sampled[name].check_recipe(bundle.manifest.recipe)
        network = runtime.move_to_device(restore_network(bundle.manifest, bundle.tensors))
        return compute_weighted_features(
            network, make_samples(sampled[name], preset_name=network.preset_name), runtime
        )

    def make_view(stage: Literal["before", "after"]) -> TsneView:
        embedding = compute_tsne(np.concatenate(list(features.values())), seed)
        agreement = {
            key: embedding.compute_agreement(values, participants) for key, values in categories.items()
        }
        has_priors = model.manifest.priors is not None
        return TsneView(model_name, has_priors, stage, embedding.points, categories, agreement)

    features = {name: compute_features(model, name) for name in sampled}
    yield make_view("before")
    if include_adapted:
        for name, site in cohorts.sites.items():
            adapted = adapt(model, site, cohorts.source, runtime=runtime, allow_unlearned=True)
            features[name] = compute_features(adapted, name)
        yield make_view("after")


def plot_tsne(
    models: Mapping[str, Bundle],
    load_cohorts: Callable[[Bundle], TsneCohorts],
    output_path: Path,
    runtime: Runtime,
    *,
    include_adapted: bool = True,
    seed: int = 0,
) -> list[TsneView]:
    """Embed the cohorts under each model, and write the page of plots.

    Args:
        models: The base models, by display name.
        load_cohorts: Returns the cohorts, prepared with the given model's recipe.
        output_path: The HTML file to write.
        runtime: The device and progress callback.
        include_adapted: Also embed each site under the model that `adapt` makes for it.
        seed: Seeds the sample of scans and the layout.

    Raises:
        DataError: There are too few scans, or `adapt` refuses a cohort.
    """
    views: list[TsneView] = []
    for name, model in models.items():
        views += _compute_views(
            name, model, load_cohorts(model), runtime, include_adapted=include_adapted, seed=seed
        )
    write_tsne_page(output_path, views)
    return views
