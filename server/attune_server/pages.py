"""HTML pages with values from sites. Each is audited, so that an erasure's receipt can list it."""

from collections.abc import Iterable
from pathlib import Path

from attune.reports.html import write_page
from attune.utils.output_detection import FileKind
from attune.utils.output_paths import check_output_file
from attune_server.state_directory import CoordinatorDirectory


def write_audited_page(
    directory: CoordinatorDirectory,
    output_file: Path,
    template: str,
    site_names: Iterable[str],
    **values: object,
) -> None:
    check_output_file(output_file, FileKind.PAGE)
    directory.open_audit_log().append("page written", to=output_file, sites=list(site_names))
    write_page(output_file, template, **values)
