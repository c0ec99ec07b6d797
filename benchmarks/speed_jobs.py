"""Time each local job by the command line and from Python, on simulated scans that are already aligned.

python -m benchmarks.speed_jobs [--scale N]... [--voxel-size MM] [--preset NAME] [--interface cli|python]...

The jobs of an imported network are included if examples/attune-monai is installed.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import attune
from attune.reports.model_card import build_model_card
from attune.schema.preset_name import DEFAULT_PRESET
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import DISEASES
from attune.simulate.study import make_hospitals, write_cohort
from attune.training.tuning import tune_process
from benchmarks.process_timing import describe_processor, run_python
from benchmarks.result_store import print_markdown

SOURCE_SCAN_COUNT, SITE_SCAN_COUNT = 300, 80
_SCANS_PER_SHARD, _SCANS_PER_SCANNER = 10, 40


def _write_shard(directory: Path, voxel_size: float, hospital: Hospital) -> Path:
    torch.set_num_threads(1)
    recipe, rng = attune.Recipe(voxel_size=voxel_size), np.random.default_rng(list(hospital.name.encode()))
    scans = generate_cohort(hospital, DISEASES["alzheimer"], [load_template_brain()], recipe, rng)
    write_cohort(directory / hospital.name, scans, recipe)
    return directory / hospital.name


def simulate_study(study: Path, voxel_size: float = 4, scale: int = 1) -> None:
    """Simulate the cohorts `source` and `north`, and the single scan `north-test`, in parallel."""
    north, write_shard = make_hospitals(attune.StudySettings())[0], partial(_write_shard, study, voxel_size)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_shard, replace(north, name="north-test", scan_count=1))
        for hospital in (
            Hospital("source", scale * SOURCE_SCAN_COUNT),
            replace(north, scan_count=scale * SITE_SCAN_COUNT),
        ):
            shards = [
                replace(hospital, name=f"{hospital.name}{n}x", scan_count=_SCANS_PER_SHARD)
                for n in range(hospital.scan_count // _SCANS_PER_SHARD)
            ]
            cohort_directory, tables = study / hospital.name, []
            for shard in pool.map(write_shard, shards):
                tables.append(pd.read_table(shard / "participants.tsv"))
                shutil.copytree(shard, cohort_directory, copy_function=shutil.move, dirs_exist_ok=True)
            pd.concat(tables).to_csv(cohort_directory / "participants.tsv", sep="\t", index=False)


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[object]
    call: Callable[[], object]


def iterate_jobs(study: Path, out: Path, preset: str, voxel_size: float) -> Iterator[Job]:
    """Yield each job as a command and as Python. Both read the cohort, and use the files of earlier jobs."""
    source, site, scan = study / "source", study / "north", study / "north-test"
    base, adapted, recipe = out / "base.attune", out / "adapted.attune", attune.Recipe(voxel_size=voxel_size)
    load, open_data = attune.Bundle.load, partial(attune.open_cohort, recipe=recipe)

    def make_adapt_job(name: str, model: Path, result: Path) -> Job:
        return Job(
            name,
            ["adapt", model, "--site", site, "--source", source, "--out", result, "--force"],
            lambda: attune.adapt(load(model), open_data(site), open_data(source), force=True).save(result),
        )

    grid, age_options = ["--voxel-size", voxel_size], attune.DataOptions(label_column="age")
    yield Job(
        "preprocess",
        ["preprocess", site, "--out", out / "mni", *grid],
        lambda: attune.preprocess(site, out / "mni", recipe),
    )
    yield Job(
        "train",
        ["train", source, "--out", base, "--preset", preset, *grid],
        lambda: attune.train(open_data(source), attune.TrainSettings(preset=preset)).save(base),
    )
    yield make_adapt_job("adapt", base, adapted)
    yield Job(
        "predict",
        ["predict", adapted, site, "--out", out / "p.csv"],
        lambda: attune.predict(load(adapted), open_data(site)).save(out / "p.csv"),
    )
    yield Job(
        "evaluate, with its page",
        ["evaluate", adapted, site, "--against", base, "--out", out / "e.html"],
        lambda: attune.evaluate_with_intervals(load(adapted), open_data(site), against=load(base)).save(
            out / "e.html"
        ),
    )
    yield Job(
        "explain one scan",
        ["explain", adapted, scan, "--out", out / "why"],
        lambda: attune.explain_scans(load(adapted), open_data(scan), out / "why"),
    )
    yield Job("model show", ["model", "show", adapted], lambda: build_model_card(load(adapted)))
    yield Job(
        "train, regression",
        [
            "train",
            source,
            "--out",
            out / "age.attune",
            "--label-column",
            "age",
            "--objective",
            "regression",
            *grid,
        ],
        lambda: attune.train(
            open_data(source, options=age_options), attune.TrainSettings(objective="regression")
        ),
    )
    if find_spec("attune_monai") and voxel_size == 4:
        from attune_monai import PRESET, build_densenet

        torch.save(build_densenet(2).state_dict(), weights := out / "densenet.pt")
        imported, classes = out / "imported.attune", ["--class", "CN", "--class", "AD"]
        yield Job(
            "model import",
            [
                "model",
                "import",
                weights,
                "--preset",
                PRESET.name,
                "--source",
                source,
                *classes,
                "--out",
                imported,
            ],
            lambda: attune.import_model(weights, open_data(source), PRESET.name, classes[1::2]).save(
                imported
            ),
        )
        yield make_adapt_job("adapt, imported", imported, out / "imported-north.attune")


def time_python_jobs(study: str, out: str, preset: str, voxel_size: str) -> None:
    """Run all jobs in this process, and print their seconds as JSON."""
    tune_process()
    seconds = {}
    for job in iterate_jobs(Path(study), Path(out), preset, float(voxel_size)):
        start_time = time.perf_counter()
        job.call()
        seconds[job.name] = time.perf_counter() - start_time
    print(json.dumps(seconds))


def time_jobs(study: Path, out: Path, preset: str, voxel_size: float, interface: str) -> dict[str, str]:
    """Return each job's measurement as text. The cache is empty at first."""
    out.mkdir()
    run = partial(run_python, ATTUNE_CACHE=out / "cache")
    if interface == "python":
        code = "import sys, benchmarks.speed_jobs as jobs; jobs.time_python_jobs(*sys.argv[1:])"
        seconds = run("-c", code, study, out, preset, voxel_size).parse_output()
        return {name: f"{value:.2f} s" for name, value in seconds.items()}
    runs = {
        job.name: run("-m", "attune_server", *job.arguments)
        for job in iterate_jobs(study, out, preset, voxel_size)
    }
    return {name: f"{run.seconds:.1f} s, {run.peak_megabytes:.0f} MB" for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--scale", type=int, action="append", help="times the scans and scanners; default: 1 and 10"
    )
    parser.add_argument("--voxel-size", type=float, default=4)
    parser.add_argument("--preset", default=DEFAULT_PRESET)
    parser.add_argument("--interface", choices=["cli", "python"], action="append")
    arguments, columns = parser.parse_args(), {}
    for scale in arguments.scale or [1, 10]:
        with tempfile.TemporaryDirectory() as directory:
            simulate_study(study := Path(directory, "study"), arguments.voxel_size, scale)
            table = pd.read_table(table_path := study / "north" / "participants.tsv")
            table["scanner"] = [f"scanner {index // _SCANS_PER_SCANNER}" for index in range(len(table))]
            table.to_csv(table_path, sep="\t", index=False)
            for interface in arguments.interface or ["cli", "python"]:
                columns[f"{interface}, {scale}×"] = time_jobs(
                    study, Path(directory, interface), arguments.preset, arguments.voxel_size, interface
                )
    print(f"{describe_processor()}\n")
    print_markdown(["Job", *columns], pd.DataFrame(columns).itertuples())


if __name__ == "__main__":
    main()
