"""A scan as it is found on disk, before its participant and visit are known."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from attune.cohort.demographics import parse_header_date
from attune.cohort.records import Problem, Scan
from attune.cohort.tables.value_parsers import Sex

_Variant = TypeVar("_Variant", bound=Hashable)


class Exclusion(NamedTuple):
    """The reason why a scan is left out."""

    code: str
    message: str


@dataclass(frozen=True)
class ScanSource:
    path: Path
    # The POSIX path relative to DATA, which `--path-pattern` is matched against.
    relative_path: str
    # The path components that can contain ids, outermost first, without the image suffix.
    names: tuple[str, ...]
    exclusion: Exclusion | None = None
    entities: Mapping[str, str] = field(default_factory=dict)
    selection: str | None = None
    dicom_files: tuple[Path, ...] = ()
    # DICOM attributes, empty if they are absent.
    patient_id: str = ""
    study_date: str = ""
    patient_sex: str = ""
    patient_birth_date: str = ""
    # The values of the DICOM header, which apply where the table has none.
    age: float | None = None
    sex: Sex | None = None
    scanner: str | None = None

    def create_scan(self, row: Scan) -> Scan:
        """Return `row` with the files and header values of this source."""
        return Scan(
            row.participant_id,
            row.session_id,
            age=row.age or self.age,
            sex=row.sex or self.sex,
            label=row.label,
            columns=row.columns,
            id_source=row.id_source,
            path=self.path,
            dicom_files=self.dicom_files,
            entities=self.entities,
            selection=self.selection,
            scanner=self.scanner,
            date=parse_header_date(self.study_date) or row.date,
        )


def create_exclusion_problem(scan: Scan, exclusion: Exclusion) -> Problem:
    subject = f"{scan.dicom_files[0].parent} ({scan.participant_id})" if scan.dicom_files else str(scan.path)
    return Problem(exclusion.code, subject, exclusion.message, scan)


def select_common_variants(
    variant_lists: Sequence[Iterable[_Variant]],
    get_preference: Callable[[_Variant], tuple[int | str, ...]],
    *,
    incremental: bool,
) -> list[_Variant]:
    """Select one variant, such as a reconstruction, from each list, so that the cohort is uniform.

    Args:
        variant_lists: The variants that each study has. No list is empty.
        get_preference: Returns the sort key that breaks ties; the lowest wins.
        incremental: Use only `get_preference`, so that a result does not depend on the other lists.

    Returns:
        For each list, its variant that occurs in the most lists.
    """
    variant_sets = list(map(set, variant_lists))
    counts = Counter(variant for variants in variant_sets for variant in variants if not incremental)
    return [
        min(variants, key=lambda variant: (-counts[variant], get_preference(variant)))
        if len(variants) > 1
        else variants.pop()
        for variants in variant_sets
    ]
