"""Base class of the records in config files, messages and bundles."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with the given field values.

        Raises:
            TypeError: A keyword is not a field of this record.
            ValidationError: A value is invalid for its field.
        """
        record_type = type(self)
        if unknown_fields := changes.keys() - record_type.model_fields.keys():
            raise TypeError(f"{record_type.__name__} has no field {', '.join(sorted(unknown_fields))}.")
        values = {name: getattr(self, name) for name in record_type.model_fields}
        record = record_type.model_validate(values | changes, by_name=True)
        record.model_fields_set.intersection_update(self.model_fields_set | changes.keys())
        return record
