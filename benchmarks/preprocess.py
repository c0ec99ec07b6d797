"""Measure preprocessing: `python -m benchmarks.preprocess accuracy|control|scale`.

`accuracy --peer` adds `benchmarks.preprocess_peer`. `benchmarks.speed_release` measures the speed.
"""

import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import typer

from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.resampling import resample_to_grid
from attune.imaging.native import to_native
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.template import load_template
from attune.imaging.volume import Affine, Mask, Volume, compute_dice
from attune.schema.recipe import Recipe
from benchmarks import preprocess_heads as heads
from benchmarks.process_timing import run_python

DATA_DIRECTORY = Path(os.environ.get("ATTUNE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
HEAD_PATH = DATA_DIRECTORY / "heads" / "IXI533-Guys-1066-T1.nii.gz"
ATTUNE = [sys.executable, "-m", "attune_server"]
RECIPE_2MM = Recipe(voxel_size=2)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _create_scratch_directory() -> Iterator[Path]:
    """Yield an empty directory, and set ATTUNE_CACHE to a path inside it."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["ATTUNE_CACHE"] = f"{directory}/.cache"
        yield Path(directory)


def _run_command(command: Sequence[object], *, check: bool = True) -> tuple[float, float, str]:
    """Return the command's duration in seconds, peak resident memory in MB, and output."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if check and process.returncode:
        raise RuntimeError(text)
    return seconds, peak / 2**20, text


def run_peer(files: Sequence[Path], directory: Path) -> float:
    """Preprocess `files` with `benchmarks.preprocess_peer` into the new `directory`, and return the seconds."""
    directory.mkdir()
    # Greedy fits at the template's resolution, and at half of it first.
    template = heads.save_volume(Volume(load_template(Recipe()), Recipe().affine), directory / "template.nii")
    return run_python("-m", "benchmarks.preprocess_peer", template, directory, *files).seconds


def _format_range(values: Sequence[float], digits: int = 3) -> str:
    low, mean, high = (round(float(f(values)), digits) for f in (np.min, np.mean, np.max))
    return f"mean {mean}, from {low} to {high} (n = {len(values)})"


def _report_alignment(
    name: str, references: Sequence[heads.Head], to_mni: Sequence[Affine], target: Mask
) -> None:
    masks = (
        head.replace_data(head.brain).apply_transform(transform).sample(RECIPE_2MM.shape, RECIPE_2MM.affine)
        > 0.5
        for head, transform in zip(references, to_mni, strict=True)
    )
    overlaps = [compute_dice(mask, target) for mask in masks]
    print(f"Reference mask on the template's, by {name}'s transform: {_format_range(overlaps)}")


def _report_peer(references: Sequence[heads.Head], target: Mask) -> None:
    files = [scan for scan, _ in heads.list_real_heads(DATA_DIRECTORY)]
    with _create_scratch_directory() as directory:
        run_peer(files, directory / "peer")
        results = [dict(np.load(directory / "peer" / f"{file.name}.npz")) for file in files]
    extraction = [
        compute_dice(result["mask"], head.brain) for result, head in zip(results, references, strict=True)
    ]
    print(f"Dice of the peer's brain extraction: {_format_range(extraction)}")
    _report_alignment(
        "the peer", references, [np.linalg.inv(result["from_mni"]) for result in results], target
    )


@app.command("accuracy")
def measure_accuracy(peer: bool = False, altered: int = 3) -> None:
    """Measure Dice on all real heads, and known rotations and bias on the last `altered`."""
    target = resample_to_grid(DATA_DIRECTORY / "cerebra" / "brain_mask.nii.gz", RECIPE_2MM) > 0.5
    references = [heads.read_head(*files) for files in heads.list_real_heads(DATA_DIRECTORY)]
    with _create_scratch_directory() as directory:
        with tarfile.open(DATA_DIRECTORY / "heads" / "studyforrest_T1w_dicom.tar.xz") as archive:
            archive.extractall(directory / "dicom", filter="data")
        cohorts = [
            open_cohort(data, RECIPE_2MM)
            for data in (DATA_DIRECTORY / "ixi_raw", HEAD_PATH, directory / "dicom")
        ]
        scans = [scan for cohort in cohorts for scan in cohort.scans]
        print(f"Passed quality control: {len(scans)}; failed: {sum(len(c.rejected) for c in cohorts)}")
        template_dice = [compute_dice(scan.load_volume() > 0, target) for scan in scans]
        print(f"Dice with the template's mask: {_format_range(template_dice)}")
        pairs, extraction = list(zip(references, cohorts[0].scans, strict=True)), []
        for head, scan in pairs:
            mask = nib.as_closest_canonical(to_native(scan.load_volume() > 0, scan, RECIPE_2MM))
            extraction.append(compute_dice(mask.get_fdata() > 0.5, head.brain))
        print(f"Dice of brain extraction: {_format_range(extraction)}")
    axes = [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)]
    errors = [heads.measure_rotation_errors(head, 30, axes) for head in references[-altered:]]
    degrees, distances_mm = np.concatenate(errors).T
    print(
        f"Rotated by 30°, error in degrees: {_format_range(degrees, 2)}; in mm: {_format_range(distances_mm, 2)}"
    )
    applied, residual = (
        100 * np.array([heads.measure_residual_bias(head) for head in references[-altered:]]).T
    )
    print(f"Bias field, SD in %: applied {_format_range(applied, 1)}; residual {_format_range(residual, 1)}")
    _report_alignment("Attune", references, [np.array(scan.result.to_mni) for _, scan in pairs], target)
    if peer:
        _report_peer(references, target)


@app.command("control")
def measure_quality_control(altered: int = 3, seeds: int = 10) -> None:
    """Count quality control results on alterations of the last real heads, and on simulated sites."""
    from attune.simulate.anatomy import load_real_brains, load_template_brain
    from attune.simulate.cohort_generator import generate_cohort
    from attune.simulate.diseases import DISEASES
    from attune.simulate.settings import StudySettings
    from attune.simulate.study import make_hospitals

    grid = Recipe()
    references = [heads.read_head(*files) for files in heads.list_real_heads(DATA_DIRECTORY)[-altered:]]
    for kind, alterations in (("valid", heads.VALID_ALTERATIONS), ("invalid", heads.INVALID_ALTERATIONS)):
        for name, alter in alterations.items():
            with _create_scratch_directory() as directory:
                for head in references:
                    heads.save_volume(alter(head), directory / f"{head.name}.nii")
                print(f"{kind}, {name}: {dict(Counter(heads.get_qc_codes(directory).values()))}")
    with _create_scratch_directory():
        anatomies = {
            "the template": [load_template_brain()],
            "real brains": load_real_brains(DATA_DIRECTORY / "ixi_mni_2mm"),
        }
    print(f"Aligned real brains that passed: {len(anatomies['real brains'])}")
    for name, brains in anatomies.items():
        codes = Counter[str]()
        for seed in range(1000, 1000 + seeds):
            for site in make_hospitals(StudySettings(seed=seed)):
                random = np.random.default_rng(seed)
                for participant in generate_cohort(
                    replace(site, scan_count=8), DISEASES["alzheimer"], brains, grid, random
                ):
                    result, _ = run_pipeline(Volume(participant.volume, grid.affine), grid, preprocessed=True)
                    codes[result.code or "passed"] += 1
        print(f"valid, simulated sites on {name}: {dict(codes)}")


def _write_bids_directory(directory: Path, count: int, scans: Iterator[Path]) -> Path:
    """Write a BIDS directory of links to `scans`."""
    for index, scan in zip(range(count), scans, strict=False):
        link = directory / f"sub-{index:05}" / "anat" / f"sub-{index:05}_T1w.nii.gz"
        link.parent.mkdir(parents=True)
        link.symlink_to(scan)
    rows = (f"sub-{index:05}\t{20 + index % 60}\t{'FM'[index % 2]}\n" for index in range(count))
    (directory / "participants.tsv").write_text("participant_id\tage\tsex\n" + "".join(rows))
    return directory


def _generate_brains(directory: Path) -> Iterator[Path]:
    grid, random = Recipe(), np.random.default_rng(0)
    for index in range(10**6):
        noisy = load_template(grid) * random.normal(1000, 50, grid.shape)
        yield heads.save_volume(Volume(noisy.astype(np.int16), grid.affine), directory / f"{index}.nii.gz")


@app.command("scale")
def measure_scaling() -> None:
    """Measure `check` on 10,000 scans, peak memory by cohort size, and a header that declares 54 TB."""
    raw = [scan for scan, _ in heads.list_real_heads(DATA_DIRECTORY)]
    for count in (1_000, 10_000):
        with _create_scratch_directory() as directory:
            seconds, peak, text = _run_command(
                [*ATTUNE, "check", _write_bids_directory(directory, count, iter(raw * count))]
            )
        print(f"check: {text.splitlines()[0]} {seconds:.1f} s, {peak:.0f} MB")
    for count, aligned in ((4, False), (23, False), (100, True), (1_000, True)):
        with _create_scratch_directory() as directory:
            data = _write_bids_directory(
                directory / "data", count, _generate_brains(directory) if aligned else iter(raw)
            )
            command = [*ATTUNE, "preprocess", data, "--out", directory / "out", *["--preprocessed"] * aligned]
            seconds, peak, _ = _run_command(command)
        print(
            f"preprocess, {count} {'aligned brains' if aligned else 'raw heads'}: {seconds:.1f} s, {peak:.0f} MB"
        )
    with _create_scratch_directory() as directory:
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))  # the command inherits the limit
        seconds, peak, text = _run_command(
            [*ATTUNE, "check", heads.write_oversized_header(directory / "huge.nii")], check=False
        )
    print(f"Oversized header under a limit of 1 GB: {seconds:.1f} s, {peak:.0f} MB.{text.splitlines()[-1]}")


if __name__ == "__main__":
    app()
