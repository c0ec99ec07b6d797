"""The layout of a site's home directory."""

from pathlib import Path

from attune.service.state_directory import StateDirectory


class SiteDirectory(StateDirectory):
    start_command = "attune-site run"
    setup_command = "attune-site join INVITE --data DATA"

    def is_set_up(self) -> bool:
        return self.membership_file.is_file()

    @property
    def membership_file(self) -> Path:
        return self.root / "membership.json"

    @property
    def next_keys_file(self) -> Path:
        """The new keys of an unfinished rotation. The coordinator may already have registered them."""
        return self.root / "keys.next.json"

    @property
    def join_attempt_file(self) -> Path:
        return self.root / "join.json"

    @property
    def shown_approval_file(self) -> Path:
        return self.run / "shown-approval"

    @property
    def job_state_file(self) -> Path:
        return self.root / "ledger.json"

    @property
    def privacy_ledger_file(self) -> Path:
        return self.root / "privacy.json"

    @property
    def tombstones_file(self) -> Path:
        return self.root / "tombstones.json"

    @property
    def round_request_file(self) -> Path:
        return self.root / "round-request.json"

    @property
    def receipts_directory(self) -> Path:
        return self.root / "receipts"

    @property
    def models_directory(self) -> Path:
        return self.root / "models"

    @property
    def jobs_directory(self) -> Path:
        return self.root / "jobs"

    @property
    def cache_directory(self) -> Path:
        """Preprocessed scans. They are patient data, and can be recomputed."""
        return self.root / "cache"
