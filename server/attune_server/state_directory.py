"""The layout of the coordinator's state directory."""

from pathlib import Path

from attune.service.state_directory import StateDirectory


class CoordinatorDirectory(StateDirectory):
    start_command = "attune serve"
    setup_command = "attune init --address HOST:PORT"

    def is_set_up(self) -> bool:
        return self.database_file.is_file() and self.config_file.is_file()

    @property
    def database_file(self) -> Path:
        return self.root / "attune.db"

    @property
    def certificate_file(self) -> Path:
        """The gateway's key, certificate and authority, in one file so that they are replaced atomically."""
        return self.root / "gateway.pem"

    @property
    def receipts_directory(self) -> Path:
        return self.root / "receipts"

    def get_base_model_file(self, model_id: str) -> Path:
        return self.root / "models" / f"{model_id}.attune"

    def get_job_directory(self, round_id: int, site_name: str) -> Path:
        return self.root / "rounds" / str(round_id) / site_name

    def list_job_directories(self, site_name: str) -> list[Path]:
        return sorted(self.root.glob(f"rounds/*/{site_name}"))

    def get_encoder_file(self, round_id: int, site_name: str) -> Path:
        """The file of a site's update."""
        return self.get_job_directory(round_id, site_name) / "encoder.safetensors"

    def get_head_file(self, round_id: int, site_name: str) -> Path:
        return self.get_job_directory(round_id, site_name) / "head.safetensors"
