"""Model names. A site keeps one active model and one history for each name, and a name has one task."""

import re
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from attune.schema.names import normalize_name
from attune.schema.record import Record
from attune.utils.hashing import compute_sha256

if TYPE_CHECKING:
    from attune.schema.manifest import Manifest

MODEL_NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,62}$"
ModelName = Annotated[str, Field(pattern=MODEL_NAME_PATTERN)]
_MAX_DEFAULT_NAME_LENGTH = 40


class ModelTask(Record):
    """What a model predicts: `classes`, or the regression `target`."""

    classes: tuple[str, ...] = ()
    target: str | None = None
    # The source's label column, if the user named it. It distinguishes two tasks with classes such as 0 and 1.
    label_column: str | None = None

    @classmethod
    def from_manifest(cls, manifest: "Manifest") -> Self:
        target = manifest.target.name if manifest.target else None
        return cls(classes=manifest.classes, target=target, label_column=manifest.label_column)

    @property
    def description(self) -> str:
        return f"{self.target} (regression)" if self.target else ", ".join(self.classes)

    @property
    def default_name(self) -> str:
        """The sorted classes or the target, such as `ad-cn`. A digest stands in for what a name cannot hold."""
        text = " ".join(self._get_normalized_outputs())
        name = "-".join(re.findall(r"[a-z0-9]+", text))
        if name and text.isascii() and len(name) <= _MAX_DEFAULT_NAME_LENGTH:
            return name
        return f"{name[:_MAX_DEFAULT_NAME_LENGTH] or 'model'}-{compute_sha256(text.encode())[:6]}"

    def matches(self, other: "ModelTask") -> bool:
        """Return whether a model for this task may replace one for `other`."""
        columns = {normalize_name(task.label_column) for task in (self, other) if task.label_column}
        return len(columns) < 2 and self._get_normalized_outputs() == other._get_normalized_outputs()

    def _get_normalized_outputs(self) -> list[str]:
        return sorted(map(normalize_name, (self.target,) if self.target else self.classes))
