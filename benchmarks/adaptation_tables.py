"""The adaptation benchmark's results as Markdown."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attune.baselines.registry import Baseline
from benchmarks.cohorts import (
    OUTPUT_DIRECTORY,
    REPORTED_SEEDS,
    REPORTED_SITES,
    TUNING_SEEDS,
    TUNING_SITES,
    compute_interval,
)
from benchmarks.result_store import ResultStore, print_markdown

RESULTS = ResultStore(OUTPUT_DIRECTORY / "adaptation")
BENCHMARK_DISEASES = ("alzheimer3", "schizophrenia")
TUNING_SEED = TUNING_SEEDS[0]
_SITES = [site.name for site in REPORTED_SITES]


def _load_values(
    method: str,
    metric: str = "balanced_accuracy",
    seeds: Sequence[int] = REPORTED_SEEDS,
    sites: Sequence[str] = _SITES,
) -> NDArray[np.float64]:
    """Return (seeds, diseases, sites) percentages, with NaN where unmeasured. Site 0 is the unshifted one."""
    return 100 * np.array(
        [
            [
                [(RESULTS.load_metrics(d, seed, site, method) or {}).get(metric, np.nan) for site in sites]
                for d in BENCHMARK_DISEASES
            ]
            for seed in seeds
        ]
    )


def _average_shifted_sites(values: NDArray[np.float64]) -> list[float]:
    """Return each seed's mean over both diseases and the shifted sites."""
    return list(values[..., 1:].mean((1, 2)))


def _format_interval(values: Sequence[float], number_format: str = ".1f") -> str:
    if len(values) == 1:
        return f"{values[0]:{number_format}}"
    mean, half_width = compute_interval(values)
    return f"{mean:{number_format}} ± {half_width:.1f}"


def _format_summary(method: str, seeds: Sequence[int] = REPORTED_SEEDS) -> list[str]:
    values, default, source_only = (_load_values(name, seeds=seeds) for name in (method, "Attune", "SrcOnly"))
    return [
        _format_interval(_average_shifted_sites(values)),
        _format_interval(_average_shifted_sites(values - default), "+.1f"),
        f"{values.mean(0).min():.1f}",
        f"{(values - source_only).mean(0).min():+.1f}",
    ]


def print_results(baselines: Sequence[Baseline], ablations: Sequence[str]) -> None:
    needs = {"Attune": "site scans"} | {baseline.name: baseline.needs for baseline in baselines}
    header = ["Shifted sites", "Against Attune", "Worst site", "Worst change from SrcOnly"]
    others = {"macro_f1": "F1", "mcc": "MCC", "auc": "AUC", "calibration_error": "ECE"}
    print_markdown(
        ["Method", "Needs", *header, *others.values()],
        [
            [
                name,
                need,
                *_format_summary(name),
                *(f"{np.mean(_average_shifted_sites(_load_values(name, m))) / 100:.2f}" for m in others),
            ]
            for name, need in needs.items()
        ],
    )
    print_markdown(
        ["Disease", "Method", *_SITES],
        [
            [disease, name, *(f"{value:.1f}" for value in _load_values(name).mean(0)[index])]
            for index, disease in enumerate(BENCHMARK_DISEASES)
            for name in ("SrcOnly", "Attune", "TarOnly")
        ],
    )
    before, after = (np.array(_average_shifted_sites(_load_values(name))) for name in ("SrcOnly", "Attune"))
    ceilings = {"TarOnly": _average_shifted_sites(_load_values("TarOnly"))}
    ceilings["SrcOnly on the unshifted site"] = list(_load_values("SrcOnly")[..., 0].mean(1))
    print_markdown(
        ["Gap from SrcOnly to", "Share closed (%)"],
        [
            [name, _format_interval(100 * (after - before) / (ceiling - before), ".0f")]
            for name, ceiling in ceilings.items()
        ],
    )
    print(
        f"Accepted: {_load_values('Attune', 'accepted').mean():.0f}% of {_load_values('Attune').size} rounds."
    )
    completed_seeds = [
        seed for seed in REPORTED_SEEDS if np.isfinite(_load_values(ablations[-1], seeds=[seed])).all()
    ]
    print(f"Ablations, on seeds {completed_seeds}:\n")
    print_markdown(
        ["Variant", *header, "Accepted (%)"],
        [
            [
                name,
                *_format_summary(name, completed_seeds),
                f"{_load_values(name, 'accepted', completed_seeds).mean():.0f}",
            ]
            for name in ("Attune", *ablations)
            if completed_seeds
        ],
    )


def print_tuning(baselines: Sequence[Baseline]) -> None:
    sites = [site.name for site in TUNING_SITES]
    print_markdown(
        ["Method", "Setting", "Balanced accuracy"],
        [
            [
                baseline.name,
                value,
                f"{_load_values(f'{baseline.name}={value}', seeds=[TUNING_SEED], sites=sites).mean():.1f}",
            ]
            for baseline in baselines
            if baseline.candidates[1:]
            for value in baseline.candidates
        ],
    )
