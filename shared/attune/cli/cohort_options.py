"""`--site-*` and `--source-*` options, which override a data option for one of a command's cohorts.

A command declares `site_options: "cohort_options.SiteOptions"` and `source_options: "cohort_options.SourceOptions"`
beside its `DataOptions`. These records are built on first use, so that `--help` does not import pydantic.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

import attune

if TYPE_CHECKING:
    from attune.schema.record import Record

    class SiteOptions(Record): ...

    class SourceOptions(Record): ...

    class TuningOptions(Record): ...

    class ReferenceOptions(Record): ...


_PREFIXES = {
    "SiteOptions": "site",
    "SourceOptions": "source",
    "TuningOptions": "tuning",
    "ReferenceOptions": "reference",
}


@cache
def __getattr__(name: str) -> type["Record"]:
    if name not in _PREFIXES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pydantic import Field, create_model

    from attune.schema.record import Record

    prefix = _PREFIXES[name]
    fields: dict[str, Any] = {
        f"{prefix}_{key}": (
            field.annotation,
            Field(
                field.default,
                title=f"Options of the {prefix} cohort",
                description=f"--{key.replace('_', '-')} for the {prefix} cohort only.",
            ),
        )
        for key, field in attune.DataOptions.model_fields.items()
    }
    return create_model(name, __base__=Record, **fields)


def apply_overrides(options: "attune.DataOptions", overrides: "Record") -> "attune.DataOptions":
    """Return `options` with the values of the prefixed options that were given."""
    changes = overrides.model_dump(exclude_defaults=True)
    return options.replace(**{key.partition("_")[2]: value for key, value in changes.items()})
