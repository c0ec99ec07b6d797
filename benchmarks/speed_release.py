"""Time the commands that users wait for against release 0.1.0, in alternation. Run it in a git clone.

python -m benchmarks.speed_release preprocess [--peer]   raw cohorts at 2 mm and at full resolution
python -m benchmarks.speed_release predict               one raw scan, with the site's daemon running
python -m benchmarks.speed_release adapt                 `train` and `adapt` with each version's default preset
"""

import compileall
import io
import os
import subprocess
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import typer

import attune
from attune.utils.parallel import get_core_count
from benchmarks import preprocess_heads as heads
from benchmarks.preprocess import DATA_DIRECTORY, HEAD_PATH, run_peer
from benchmarks.process_timing import describe_processor, run_python
from benchmarks.result_store import print_markdown
from benchmarks.speed_jobs import simulate_study

_RELEASE_COMMIT, _RELEASE, _CURRENT = "61d18fd", "0.1.0", "Attune"
_REPOSITORY = Path(__file__).parents[1]
_PACKAGE_DIRECTORIES = ("shared", "server", "site_client")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Workspace:
    """A directory with the release's source. Both versions run from compiled bytecode, as installed ones do."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._counter = directory, count()
        self._roots = {_RELEASE: directory / "release", _CURRENT: _REPOSITORY}
        archive = subprocess.check_output(["git", "archive", _RELEASE_COMMIT], cwd=_REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(self._roots[_RELEASE], filter="data")
        for root in self._roots.values():
            for name in _PACKAGE_DIRECTORIES:
                compileall.compile_dir(root / name, quiet=1)

    def make_path(self, suffix: str = "") -> Path:
        return self.directory / f"{next(self._counter)}{suffix}"

    def time_command(self, version: str, *arguments: object, cache: Path | None = None) -> float:
        """Return the seconds that `attune` takes. The default cache is empty."""
        python_path = os.pathsep.join(str(self._roots[version] / name) for name in _PACKAGE_DIRECTORIES)
        environment = {"PYTHONPATH": python_path, "ATTUNE_CACHE": cache or self.make_path()}
        return run_python("-m", "attune_server", *arguments, **environment).seconds


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    print(f"{describe_processor()}\n")
    with tempfile.TemporaryDirectory() as directory:
        yield Workspace(Path(directory))


def compare_versions(
    time_jobs: Callable[[str], Mapping[str, float]], versions: Sequence[str], repeats: int
) -> None:
    """Print each job's median time in Attune and in `versions`. `time_jobs` returns one version's seconds by job."""
    timings: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for version in [_CURRENT, *versions] * repeats:
        for job, seconds in time_jobs(version).items():
            timings[job][version].append(seconds)
    rows = []
    for job, seconds in timings.items():
        current, *others = map(median, seconds.values())
        rows.append([job, *(f"{value:.2f}" for value in (current, *others, *np.divide(others, current)))])
    print_markdown(
        ["Job", *(f"{name} (s)" for name in (_CURRENT, *versions)), *(f"× {n}" for n in versions)], rows
    )


def write_noisy_copies(scans: Sequence[Path], scan_count: int, directory: Path) -> Path:
    """Write `scan_count` heads with different noise, so that no cache takes one for another."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, scan in enumerate(islice(cycle(scans), scan_count)):
        image = nib.load(scan)
        data = image.get_fdata(dtype=np.float32)
        noisy = data * (1 + 0.01 * rng.standard_normal(data.shape, np.float32))
        nib.Nifti1Image(noisy.round().astype(np.int16), image.affine).to_filename(
            directory / f"P{index:03}.nii.gz"
        )
    return directory


@app.command("preprocess")
def compare_preprocessing(peer: bool = False, scan_count: int = 80, repeats: int = 1) -> None:
    with open_workspace() as workspace:
        real_heads = [scan for scan, _ in heads.list_real_heads(DATA_DIRECTORY)]
        cohorts = {
            f"{scan_count} heads at {name}": write_noisy_copies(scans, scan_count, workspace.make_path())
            for name, scans in {"2 mm": real_heads, "1 mm": [HEAD_PATH]}.items()
        }

        def time_cohort(version: str, data: Path) -> float:
            if version == "peer":
                return run_peer(sorted(data.iterdir()), workspace.make_path())
            return workspace.time_command(version, "preprocess", data, "--out", workspace.make_path())

        compare_versions(
            lambda version: {job: time_cohort(version, data) for job, data in cohorts.items()},
            [_RELEASE, *["peer"] * peer],
            repeats,
        )


@app.command("adapt")
def compare_training(repeats: int = 3) -> None:
    with open_workspace() as workspace:
        simulate_study(study := workspace.make_path())

        def time_jobs(version: str) -> dict[str, float]:
            seconds, run, source, site = (
                {},
                partial(workspace.time_command, version),
                study / "source",
                study / "north",
            )
            for state, prepared_cohorts in {"prepared scans": (source, site), "new scans": ()}.items():
                base, cache = workspace.make_path(), workspace.make_path()
                for cohort in prepared_cohorts:
                    run("preprocess", cohort, "--out", workspace.make_path(), cache=cache)
                adapt = ("adapt", base, "--site", site, "--source", source, "--out")
                seconds[f"train, {state}"] = run("train", source, "--out", base, cache=cache)
                seconds[f"adapt, {state}"] = run(*adapt, workspace.make_path(), cache=cache)
            return seconds | {"adapt, without the cache of train": run(*adapt, workspace.make_path())}

        compare_versions(time_jobs, [_RELEASE], repeats)


@app.command("predict")
def compare_prediction(repeats: int = 7) -> None:
    """The release runs `attune predict`, which does less than its `attune-site predict`, and uses no daemon."""
    from tests.support import pacs_site
    from tests.support.in_process_site import activate_model
    from tests.support.process_cluster import DaemonProcess, wait_until

    os.environ["OMP_NUM_THREADS"] = str(get_core_count())  # for the daemon
    with open_workspace() as workspace:
        simulate_study(study := workspace.make_path())
        models = {version: workspace.make_path() for version in (_CURRENT, _RELEASE)}
        for version, model in models.items():
            workspace.time_command(version, "train", study / "north", "--out", model)
        scans = write_noisy_copies([HEAD_PATH], 2 * repeats, workspace.make_path()).iterdir()
        (site_directory := workspace.make_path()).mkdir()
        home, _ = pacs_site.create_pacs_site(site_directory, pacs=None)
        activate_model(home, attune.Bundle.load(models[_CURRENT]), preprocessed=False)
        daemon = DaemonProcess("attune_site", home, gated=False).start()

        def time_jobs(version: str) -> dict[str, float]:
            arguments = (next(scans), "--out", workspace.make_path(".csv"))
            if version == _RELEASE:
                return {"predict": workspace.time_command(version, "predict", models[version], *arguments)}
            return {
                "predict": run_python("-m", "attune_site", "predict", *arguments, "--home", home.root).seconds
            }

        try:
            worker = daemon.get_worker_process()
            wait_until(lambda: worker.cpu_percent(1) < 5)
            compare_versions(time_jobs, [_RELEASE], repeats)
        finally:
            daemon.stop()


if __name__ == "__main__":
    app()
