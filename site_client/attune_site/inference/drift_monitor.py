"""Detects when new scans differ from those that a model was adapted on, separately for each scanner.

Only the latest new scans are compared: over a whole archive, a scanner upgrade would be a minority for months.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import FileLock

from attune.errors import StorageError
from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune.schema.results import DriftResult
from attune_site.model_index import select_largest_drift
from attune_site.privacy.tombstones import Tombstones
from attune_site.state_directory import SiteDirectory

if TYPE_CHECKING:
    from attune.bundle.serialization import Bundle
    from attune.imaging.dataset.records import PreparedCohort
    from attune.workflows.predict import Predictions

WINDOW_SIZE = 20
# The window of the scans that none of the model's scanners covers.
OTHER_SCANNERS = ""
DRIFT_ADVICE = (
    "Recent scans differ from those that the active model was adapted on, as after a scanner upgrade. "
    "Set `data` to scans like the new ones, and run `attune-site request-round`."
)


class WindowEntry(Record):
    # The participant's `Tombstones.hash_id`. None if version 0.1.0 recorded the scan.
    pseudonym: str | None
    descriptors: tuple[float, ...]


class DriftState(Record):
    """The content of `drift/MODEL.json`."""

    version: Literal[2] = 2
    model: str | None
    # The pseudonym of each scan that the model was adapted on or has scored since, by the scan's digest.
    scans: dict[str, str | None] = {}  # noqa: RUF012
    # By scanner name: the latest `WINDOW_SIZE` new scans, and their distance from the scanner's profile.
    windows: dict[str, tuple[WindowEntry, ...]] = {}  # noqa: RUF012
    results: dict[str, DriftResult] = {}  # noqa: RUF012


def _migrate_state(document: dict[str, Any]) -> dict[str, Any]:
    return {
        "model": document["model"],
        "scans": dict.fromkeys(document["seen"]),
        "windows": {OTHER_SCANNERS: [{"pseudonym": None, "descriptors": row} for row in document["recent"]]},
        "results": {OTHER_SCANNERS: document["verdict"]} if document["verdict"] else {},
    }


class DriftMonitor:
    """Keeps a sliding window of descriptors for each model and scanner. Several processes can use it at once."""

    def __init__(self, home: SiteDirectory) -> None:
        self._directory = home.root / "drift"
        # Version 0.1.0 has one file, for the model that was active.
        self._version_1_file = home.root / "drift.json"
        self._lock = FileLock(home.root / "drift.lock", mode=0o600)

    def _get_file(self, model_id: str) -> Path:
        return self._directory / f"{model_id}.json"

    def _read_state(self, path: Path) -> DriftState | None:
        """A damaged file starts a new window: monitoring must not block predictions."""
        try:
            return load_record(DriftState, path, [_migrate_state])
        except (StorageError, OSError):
            return None

    def _load_state(self, model_id: str) -> DriftState:
        state = self._read_state(self._get_file(model_id)) or self._read_state(self._version_1_file)
        return state if state and state.model == model_id else DriftState(model=model_id)

    def get_scanner_results(self, model_id: str) -> dict[str, DriftResult]:
        """Return the latest result for each scanner from which the model has scored a new scan."""
        return self._load_state(model_id).results

    def get_drift_result(self, model_id: str | None) -> DriftResult | None:
        """Return the result of the scanner that has drifted most, or None until the model scores a new scan."""
        return select_largest_drift(self.get_scanner_results(model_id).values()) if model_id else None

    def reset(self, model_id: str, pseudonyms: Mapping[str, str]) -> None:
        """Start empty windows for a model. `pseudonyms` has the scans that it was adapted on, by digest."""
        with self._lock:
            save_record(DriftState(model=model_id, scans=dict(pseudonyms)), self._get_file(model_id))

    def record_scans(
        self, model: "Bundle", cohort: "PreparedCohort", predictions: "Predictions", tombstones: Tombstones
    ) -> dict[str, DriftResult]:
        """Add the scans that `model` has not seen to their scanners' windows, and return all results."""
        import numpy as np

        from attune.methods.drift import detect_drift

        profiles = {fit.name: fit.profile for fit in model.manifest.scanners}
        if (default_profile := model.manifest.profile) is None:
            return {}
        with self._lock:
            state = self._load_state(model.id)
            scans, windows, results = dict(state.scans), dict(state.windows), dict(state.results)
            changed_scanners = set()
            for item, row, descriptors in zip(
                cohort.scans, predictions.rows, predictions.descriptors, strict=False
            ):
                if item.digest not in scans:
                    scans[item.digest] = pseudonym = tombstones.hash_id(item.scan.participant_id)
                    scanner = row.scanner_fit or OTHER_SCANNERS
                    entry = WindowEntry(pseudonym=pseudonym, descriptors=descriptors.tolist())
                    windows[scanner] = (*windows.get(scanner, ()), entry)[-WINDOW_SIZE:]
                    changed_scanners.add(scanner)
            for scanner in changed_scanners:
                profile = profiles.get(scanner, default_profile)
                # A version 1 profile has only the leading descriptors.
                rows = [entry.descriptors[: len(profile.centre)] for entry in windows[scanner]]
                results[scanner] = detect_drift(np.array(rows), profile)
            if changed_scanners:
                save_record(
                    state.replace(scans=scans, windows=windows, results=results), self._get_file(model.id)
                )
        return results

    def remove_participant(self, pseudonym: str) -> int:
        """Remove a participant's scans, and all whose participant is unknown. Returns the number of the former."""
        removed_digests, removed_pseudonyms = set(), (pseudonym, None)
        with self._lock:
            for path in (self._version_1_file, *self._directory.glob("*.json")):
                if (state := self._read_state(path)) is None:
                    path.unlink(missing_ok=True)
                    continue
                removed_digests |= {digest for digest, owner in state.scans.items() if owner == pseudonym}
                scans = {
                    digest: owner for digest, owner in state.scans.items() if owner not in removed_pseudonyms
                }
                windows = {
                    scanner: tuple(entry for entry in window if entry.pseudonym not in removed_pseudonyms)
                    for scanner, window in state.windows.items()
                }
                # The result for a short window would describe the participant.
                results = {
                    scanner: result
                    for scanner, result in state.results.items()
                    if result.detected or windows[scanner] == state.windows[scanner]
                }
                save_record(state.replace(scans=scans, windows=windows, results=results), path)
        return len(removed_digests)
