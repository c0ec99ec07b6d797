"""Measure training on the GPU, or on the CPU if there is none. Without arguments, run both parts.

python -m benchmarks.speed steps      one step of each neural preset, compared with plain and tuned PyTorch
python -m benchmarks.speed accuracy   training time and accuracy of the default, `compact` and `paper`
"""

import argparse
import time

import torch

import attune
from attune.schema.preset_name import DEFAULT_PRESET
from attune.training.tuning import tune_process
from attune.workflows.train_network import make_schedule
from benchmarks import cohorts
from benchmarks.process_timing import describe_processor, run_python
from benchmarks.result_store import print_markdown

_ON_GPU = torch.cuda.is_available()
# Preset, voxel size, batch size and number of timed steps.
_STEP_CASES = (
    [("paper", 4, 6, 100), ("paper", 2, 6, 100), ("paper", 1, 6, 60), ("unet", 1, 2, 20)]
    if _ON_GPU
    else [("paper", 4, 6, 30), ("paper", 2, 6, 5), ("unet", 4, 2, 10)]
)


def benchmark_steps() -> None:
    rows = []
    for case in _STEP_CASES:
        runs = [
            run_python("-m", "benchmarks.speed_steps", implementation, *case)
            for implementation in ("plain", "tuned", "attune")
        ]
        plain, tuned, optimized = (run.parse_output()["seconds"] for run in runs)
        memory = " / ".join(
            f"{run.parse_output()['gpu_megabytes'] or run.peak_megabytes:.0f}" for run in runs
        )
        rows.append(
            [
                *case[:3],
                *(f"{value:.3f}" for value in (plain, tuned, optimized)),
                f"{plain / optimized:.1f}",
                f"{tuned / optimized:.1f}",
                memory,
            ]
        )
    print_markdown(
        ["Preset", "mm", "Batch", "Plain (s)", "Tuned (s)", "Attune (s)", "× plain", "× tuned", "Peak MB"],
        rows,
    )


def benchmark_accuracy() -> None:
    """Time each preset. Plain PyTorch computes the same as `paper`, so its time is extrapolated from a step."""
    source = cohorts.load_source_cohort("alzheimer3", 0)
    test, rows = cohorts.load_test_cohort(cohorts.REPORTED_SITES[0], "alzheimer3", 0), []
    for preset in (DEFAULT_PRESET, "compact", "paper"):
        start_time = time.perf_counter()
        model = attune.train(source, settings := attune.TrainSettings(preset=preset))
        seconds = time.perf_counter() - start_time
        rows.append([preset, f"{seconds:.0f}", f"{attune.evaluate(model, test)['balanced_accuracy']:.1%}"])
    schedule, scan_count = make_schedule(settings), model.manifest.lineage[0].scans or 0
    step_seconds = run_python(
        "-m", "benchmarks.speed_steps", "plain", "paper", 4, schedule.batch_size, 10
    ).parse_output()["seconds"]
    rows.append(
        [
            "paper, plain PyTorch (extrapolated)",
            f"{step_seconds * schedule.epochs * schedule.count_steps_per_epoch(scan_count):.0f}",
            "",
        ]
    )
    print_markdown(["Training at 4 mm", "Seconds", "Balanced accuracy"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["steps", "accuracy"])
    arguments = parser.parse_args()
    print(f"{describe_processor()}\n")
    if "steps" in arguments.parts:
        benchmark_steps()
    if "accuracy" in arguments.parts:
        tune_process()
        benchmark_accuracy()


if __name__ == "__main__":
    main()
