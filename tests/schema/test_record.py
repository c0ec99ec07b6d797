from itertools import count

import pytest
from pydantic import Field, ValidationError

from attune.schema.record import Record


class Job(Record):
    serial_number: int = Field(default_factory=count().__next__)
    epochs: int = Field(1, ge=1)
    tasks: tuple[str, ...] = ()
    keys: int = 0  # makes `dict(job)` fail


def test_replace_converts_changed_fields_and_keeps_others():
    job = Job(epochs=3)
    changed = job.replace(tasks=["age"])
    assert changed == Job(serial_number=job.serial_number, epochs=3, tasks=("age",))
    assert changed.model_fields_set == {"epochs", "tasks"}
    assert job.tasks == ()


def test_replace_rejects_unknown_field():
    with pytest.raises(TypeError, match="Job has no field epoch"):
        Job().replace(epoch=2)


def test_replace_rejects_invalid_value():
    with pytest.raises(ValidationError, match="epochs"):
        Job().replace(epochs=0)
