"""The page of each explained scan, and the index page."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cmp_to_key
from pathlib import Path
from typing import Protocol

import numpy as np

from attune.bundle.serialization import Bundle
from attune.cohort.records import Scan
from attune.explain.atlas import Atlas
from attune.explain.evidence import ColorLegend, Evidence, compute_evidence
from attune.explain.explainer import Explanation
from attune.explain.visit_order import compare_visits
from attune.imaging.volume import Volume
from attune.reports.html import write_page
from attune.reports.model_card import build_model_card
from attune.reports.overlays import Orientation, OverlayRenderer, Point, find_peak
from attune.schema.results import PredictionStatus

_MAX_REGIONS_SHOWN = 8
# A page shows the most probable classes. The NIfTI files cover all classes.
_MAX_CLASSES_SHOWN = 3
_MAX_VISITS_SHOWN = 20
# The slices of a scan without a prediction, in MNI coordinates. They show the hippocampus and the ventricles.
_DEFAULT_CENTER = (-26, -20, 12)
_PAGE_ZOOM, _ATTENTION_ZOOM, _THUMBNAIL_ZOOM = 2, 1.5, 0.7


class ScanResult(Protocol):
    """A row of predictions.csv. The templates also read its other columns."""

    @property
    def status(self) -> PredictionStatus: ...


@dataclass(frozen=True)
class Visit:
    """A scan, its result, and the path of its page relative to the index page."""

    scan: Scan
    result: ScanResult
    page: str


@dataclass(frozen=True)
class EvidencePanel:
    """One map on the slices through its `peak`, with the regions whose totals are largest."""

    legend: ColorLegend
    peak: Point
    overlay_uri: str
    attention_uri: str | None
    region_totals: list[tuple[str, float]]


@dataclass(frozen=True)
class _Thumbnail:
    uri: str
    center: Point
    legend: ColorLegend | None
    region_names: list[str]


class ExplanationPages:
    """Writes the pages of `visits` to `directory`. An out-of-distribution scan's pages show no model output."""

    def __init__(
        self,
        directory: Path,
        model: Bundle,
        visits: Sequence[Visit],
        atlas: Atlas | None,
        orientation: Orientation,
    ) -> None:
        self._directory, self._manifest, self._visits = directory, model.manifest, visits
        self._atlas, self._orientation = atlas, orientation
        self._values = {
            "manifest": model.manifest,
            "card": build_model_card(model),
            "orientation": orientation,
        }
        self._thumbnails: dict[int, _Thumbnail] = {}
        self._visits_by_participant: dict[str, list[Visit]] = defaultdict(list)
        for visit in visits:
            self._visits_by_participant[visit.scan.participant_id].append(visit)

    def _find_top_regions(self, evidence: Evidence) -> list[tuple[str, float]]:
        if not (atlas := self._atlas):
            return []
        scores = atlas.compute_scores(evidence.values[None])[0]
        return [
            (atlas.regions[index].name, float(scores[index] * atlas.volumes_ml[index]))
            for index in np.argsort(-scores)[:_MAX_REGIONS_SHOWN]
            if scores[index] > 0
        ]

    def _make_panel(
        self, renderer: OverlayRenderer, explanation: Explanation, evidence: Evidence
    ) -> EvidencePanel:
        peak, attention_uri = find_peak(Volume(evidence.levels, renderer.affine)), None
        if explanation.attention is not None:
            attention_uri = renderer.render_attention(
                explanation.attention[evidence.output_index], peak, zoom=_ATTENTION_ZOOM
            )
        overlay_uri = renderer.render_map(evidence.levels, peak, zoom=_PAGE_ZOOM)
        return EvidencePanel(
            evidence.legend, peak, overlay_uri, attention_uri, self._find_top_regions(evidence)
        )

    def _find_other_visits(self, visit: Visit) -> list[tuple[Visit, bool]]:
        """Return the participant's visits that are not later, latest first, and whether each is earlier."""
        others = [
            other for other in self._visits_by_participant[visit.scan.participant_id] if other is not visit
        ]
        others.sort(key=cmp_to_key(lambda first, second: compare_visits(second.scan, first.scan)))
        orders = [compare_visits(other.scan, visit.scan) for other in others]
        return [(other, order < 0) for other, order in zip(others, orders, strict=True) if order <= 0]

    def write_scan_page(self, index: int, explanation: Explanation) -> None:
        """Write the page of `visits[index]`."""
        visit, brain = self._visits[index], explanation.scan.load_volume().astype(np.float32)
        renderer = OverlayRenderer(brain, self._manifest.recipe.affine, self._orientation)
        is_withheld = visit.result.status is PredictionStatus.OUT_OF_DISTRIBUTION
        maps = [] if is_withheld else compute_evidence(explanation, self._manifest, _MAX_CLASSES_SHOWN)
        panels = [self._make_panel(renderer, explanation, evidence) for evidence in maps]
        center, no_levels = panels[0].peak if panels else _DEFAULT_CENTER, np.zeros_like(brain)
        write_page(
            self._directory / visit.page,
            "explanation.html",
            **self._values,
            visit=visit,
            other_visits=self._find_other_visits(visit)[:_MAX_VISITS_SHOWN],
            explanation=explanation,
            panels=panels,
            center=center,
            scan_uri=renderer.render_map(no_levels, center, zoom=_PAGE_ZOOM),
            has_atlas=self._atlas is not None,
        )
        self._thumbnails[index] = _Thumbnail(
            renderer.render_map(maps[0].levels if maps else no_levels, center, zoom=_THUMBNAIL_ZOOM),
            center,
            panels[0].legend if panels else None,
            [name for name, _ in panels[0].region_totals] if panels else [],
        )

    def write_index_page(self, name: str, rejected: Sequence[ScanResult], warnings: Sequence[str]) -> None:
        """Write the list of all scans, after their own pages."""
        entries = [(visit, self._thumbnails[index]) for index, visit in enumerate(self._visits)]
        write_page(
            self._directory / name,
            "explanations.html",
            **self._values,
            entries=entries,
            rejected=rejected,
            warnings=warnings,
        )
