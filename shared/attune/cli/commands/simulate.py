"""The `simulate` command."""

import attune
from attune.cli.arguments import AnatomyOption, OutputDirectoryOption
from attune.cli.model_options import expand_model_options
from attune.cli.output import JsonFlag, print_json, print_stdout, show_progress


@expand_model_options
def simulate(
    out: OutputDirectoryOption,
    settings: "attune.StudySettings",
    anatomy: AnatomyOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a simulated source cohort and three hospitals, each with a test set.

    Example: attune simulate --out study
    """
    from attune.cli.analysis_responses import SimulateResponse
    from attune.simulate.study import write_study

    with show_progress() as progress:
        cohorts = write_study(out, settings, anatomy=anatomy, progress=progress)
    if as_json:
        print_json(SimulateResponse(cohorts=cohorts))
    else:
        print_stdout(f"Wrote simulated cohorts to {out}: {', '.join(cohorts)}.")
