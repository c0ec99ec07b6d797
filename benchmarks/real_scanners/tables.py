"""The benchmark's tables, from whichever results are stored."""

from collections.abc import Sequence
from functools import cache
from itertools import permutations, product

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.real_scanners import methods, tasks
from benchmarks.real_scanners.methods import DEFAULT, UNADAPTED
from benchmarks.result_store import ResultStore, print_markdown

STORE = ResultStore(tasks.DIRECTORY / "results")
DIAGNOSIS_SCANNERS = {"barcelona": "schizophrenia", "novosibirsk": "depression"}
_BOOTSTRAP_COUNT = 2000
_CELL = ["task", "source", "site"]
_METHODS = (
    DEFAULT,
    UNADAPTED,
    methods.COMPACT,
    *methods.LABEL_FREE_BASELINES,
    *methods.ABLATIONS,
    *methods.PRIVACY_VARIANTS,
)


@cache
def _get_participant_weights(site: str) -> pd.DataFrame:
    """Return (participants, 1 + resamples) counts. All methods and tasks share them, so intervals are paired."""
    participants = tasks.load_scanner(site).split_groups
    rng, count = np.random.default_rng(tasks.SCANNERS.index(site)), len(participants)
    resamples = rng.multinomial(count, np.full(count, 1 / count), _BOOTSTRAP_COUNT)
    return pd.DataFrame(np.vstack([np.ones(count), resamples]).T, index=participants)


@cache
def _get_scan_weights(task: str, site: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels, and the weights that turn correct predictions into balanced accuracies in percent."""
    cohort = tasks.load_test_cohort(task, site)
    labels, counts = (
        tasks.get_labels(cohort),
        _get_participant_weights(site).loc[cohort.split_groups].to_numpy(),
    )
    class_totals = np.array([counts[labels == label].sum(0) for label in (0, 1)])
    return labels, 50 * counts / class_totals[labels]


def _load_results(seeds: Sequence[int]) -> pd.DataFrame:
    rows = []
    all_tasks, pairs = (*tasks.TASKS, tasks.HELD_OUT_TASK), list(permutations(tasks.SCANNERS, 2))
    for name, task, (source, site), mix, seed in product(_METHODS, all_tasks, pairs, tasks.MIXES, seeds):
        stored = STORE.load_metrics(name, task, source, site, None if name == UNADAPTED else mix, seed)
        for setting, result in (stored or {}).items():
            labels, weights = _get_scan_weights(task, site)
            is_correct = (np.array(result["probabilities"]) > 0.5) == labels
            key = {"method": name, "setting": setting, "task": task, "source": source, "site": site}
            scores = {"accuracy": is_correct @ weights[:, 0], "resampled": is_correct @ weights[:, 1:]}
            rows.append(key | {"mix": mix or 0.0, "seed": seed, "is_correct": is_correct} | scores | result)
    results = pd.DataFrame(rows)
    # An interrupted run can leave a cell that has nothing to be paired with.
    return results.groupby([*_CELL, "mix", "seed"]).filter(lambda cell: (cell["method"] == DEFAULT).any())


def _keep_best_settings(results: pd.DataFrame) -> pd.DataFrame:
    """Give each baseline the setting that is best on the reported cells, which is an upper bound for it."""
    means = results.groupby(["method", "setting"])["accuracy"].mean()
    best = set(means.groupby("method").idxmax())
    return results[[key in best for key in zip(results["method"], results["setting"], strict=True)]]


def _format_group(group: tuple[str, ...] | str | float) -> str:
    if isinstance(group, float):
        return f"{group:.0%}" if group else "as is"
    return group if isinstance(group, str) else ", ".join(group)


def _print_comparison(title: str, results: pd.DataFrame, columns: list[str]) -> None:
    print(f"{title}\n")
    results, key = _keep_best_settings(results), [*_CELL, "mix", "seed"]
    default = results[results["method"] == DEFAULT].set_index(key)
    groups, rows = list(default.groupby(columns, sort=False).groups), []
    for name, own in results.groupby("method", sort=False):
        paired = default.loc[own.set_index(key).index]
        low, high = np.quantile(
            np.mean([*paired["resampled"]], 0) - np.mean([*own["resampled"]], 0), [0.025, 0.975]
        )
        difference = f"{paired['accuracy'].mean() - own['accuracy'].mean():+.1f} ({low:+.1f} to {high:+.1f})"
        means = own.groupby(columns)["accuracy"].mean().reindex(groups)
        rows.append(
            [name, *means.round(1), round(own["accuracy"].mean(), 1), "" if name == DEFAULT else difference]
        )
    print_markdown(["Method", *map(_format_group, groups), "Mean", "Attune's lead (95% interval)"], rows)


def _print_safety(results: pd.DataFrame) -> None:
    print("Acceptance and the label-free estimate\n")
    rows, key = [], [*_CELL, "mix", "seed"]
    by_method = {name: own.set_index(key) for name, own in _keep_best_settings(results).groupby("method")}
    rounds = by_method[DEFAULT].assign(
        change=by_method[DEFAULT]["accuracy"] - by_method[UNADAPTED]["accuracy"],
        ridge=by_method["Ridge"]["accuracy"],
    )
    for (source, mix), own in rounds.groupby(["source", "mix"], sort=False):
        accepted = own[[acceptance["accepted"] for acceptance in own["acceptance"]]]
        estimates = 100 * pd.DataFrame(
            [acceptance["estimated_accuracy"] for acceptance in accepted["acceptance"]]
        )
        truth, changes = accepted["accuracy"].to_numpy(), own.groupby(_CELL)["change"].mean()
        statuses = np.concatenate(accepted["statuses"].tolist())
        rows.append([
            source,
            _format_group(mix),
            f"{len(accepted)} of {len(own)}",
            f"{changes.min():+.1f}",
            f"{own['change'].min():+.1f}",
            int(((truth < 60) & (accepted["ridge"] > 80)).sum()),
            f"{(estimates['value'] - truth).abs().mean():.1f}",
            f"{((estimates['low'] <= truth) & (truth <= estimates['high'])).mean():.0%}",
            f"{np.mean(statuses == 'out_of_distribution'):.1%}",
        ])  # fmt: skip
    header = ["Source", "Positive", "Accepted", "Worst cell", "Worst round", "Broken and accepted"]
    print_markdown([*header, "Estimate error", "90% interval covers", "Out of distribution"], rows)

    print("The unadapted model on atrophy\n")
    rows = []
    unadapted = results[
        (results["method"] == UNADAPTED) & (results["task"] == "atrophy") & (results["mix"] == 0)
    ]
    for (source, site), own in unadapted.groupby(["source", "site"], sort=False):
        has_prediction = np.concatenate(own["statuses"].tolist()) != "out_of_distribution"
        is_correct = np.concatenate(own["is_correct"].tolist())[has_prediction]
        rows.append(
            [
                source,
                site,
                f"{has_prediction.mean():.1%}",
                f"{is_correct.mean():.0%}" if len(is_correct) else "",
            ]
        )
    print_markdown(["Source", "Site", "Scans with a prediction", "Of those, correct"], rows)


def _print_diagnoses(seeds: Sequence[int]) -> None:
    rows = []
    for scanner, diagnosis in DIAGNOSIS_SCANNERS.items():
        if stored := list(filter(None, (STORE.load_metrics("diagnosis", scanner, seed) for seed in seeds))):
            labels, learned = (
                tasks.get_labels(tasks.load_diagnosis_cohort(scanner)),
                [r["learned"] for r in stored],
            )
            aucs = {
                name: np.mean([roc_auc_score(labels, result["probabilities"][name]) for result in stored])
                for name in stored[0]["probabilities"]
            }
            default_auc, learned_count = aucs.pop(UNADAPTED), f"{np.sum(learned)} of {np.size(learned)}"
            rows.append(
                [f"{diagnosis}, {scanner}", f"{default_auc:.2f}", f"{max(aucs.values()):.2f}", learned_count]
            )
    print_markdown(["Diagnosis", "Attune AUC", "Ridge AUC", "Models reported as learned"], rows)


def _print_mixed_site(seeds: Sequence[int]) -> None:
    rows = [
        {"task": task, "variant": variant} | metrics
        for task, seed in product(tasks.TASKS, seeds)
        for variant, metrics in (STORE.load_metrics("mixed", task, seed) or {}).items()
    ]
    if rows:
        by_variant = (results := pd.DataFrame(rows)).groupby("variant", sort=False)
        table = results.pivot_table("accuracy", "variant", "task", sort=False).join(
            by_variant.mean(numeric_only=True)
        )
        header = ["Mixed scanners", *table.columns[:-3], "Mean", "Out of distribution (%)", "Scanners fitted"]
        print_markdown(header, table.round(1).itertuples())


def _print_brain_age() -> None:
    if stored := STORE.load_metrics("age"):
        header = ["Brain age", "Mean absolute error", "Mean error", "90% interval covers (%)"]
        print_markdown(header, pd.DataFrame(stored).T.round(1).itertuples())


def print_tables(seeds: Sequence[int]) -> None:
    results = _load_results(seeds)
    is_london, is_natural = results["source"] == tasks.SCANNERS[0], results["mix"] == 0
    is_main_task, is_ablation = results["task"].isin(tasks.TASKS), results["method"].isin(methods.ABLATIONS)
    is_privacy, is_default = results["method"].isin(methods.PRIVACY_VARIANTS), results["method"] == DEFAULT
    has_ablation = results["seed"].isin(results["seed"][is_ablation])
    is_full_grid = results["method"].isin((DEFAULT, UNADAPTED, *methods.CLASSICAL_BASELINES))
    for title, selection, columns in (
        ("From London", is_london & is_main_task & is_natural & ~is_ablation & ~is_privacy, ["task", "site"]),
        (
            "From London, by the site's fraction of positives",
            is_london & is_main_task & is_full_grid,
            ["mix"],
        ),
        ("By source, over all fractions", is_main_task & is_full_grid, ["source"]),
        ("The held-out lesion", ~is_main_task & is_natural, ["site"]),
        ("Ablations", is_london & is_main_task & has_ablation & (is_ablation | is_default), ["mix"]),
        ("Private rounds", is_london & is_main_task & is_natural & (is_privacy | is_default), ["task"]),
    ):
        if selection.any():
            _print_comparison(title, results[selection], columns)
    _print_safety(results[is_main_task & is_full_grid])
    _print_diagnoses(seeds)
    _print_mixed_site(seeds)
    _print_brain_age()
