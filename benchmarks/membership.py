"""Membership AUC of what Attune releases, on the public real cohorts, with a 95% interval over the trials.

updates     a site's default update: exact, in one private round, and in all the rounds of a budget
statistics  the source statistics in a default bundle, an exact profile, and the mean brain of a neural preset
weights     the heads of a default bundle
paper       the encoder that method `paper` sends for the `compact` preset
"""

import argparse
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from scipy import stats

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.drift import compute_image_descriptors, fit_descriptor_profile
from attune.methods.encoder_adaptation import compute_auxiliary_outputs
from attune.methods.harmonization.reference_model import encode_covariates
from attune.methods.losses import compute_auxiliary_loss
from attune.methods.site_statistics import compute_site_statistics, encode_regressors
from attune.methods.target_encoding import find_tasks, make_labeled_samples, make_samples
from attune.presets.network_factory import restore_network
from attune.privacy import accountant
from attune.privacy.update import STATISTICS_KEY, privatize_update
from attune.schema.results import DescriptorProfile
from attune.schema.settings import AdaptSettings, TrainSettings
from attune.training.inference import iterate_batches, run_inference
from attune.training.runtime import create_runtime
from attune.training.tuning import tune_process
from attune.workflows.adapt import adapt_at_site
from attune.workflows.source_identity import find_training_participants
from attune.workflows.source_summary import describe_population, fit_source_profile
from attune.workflows.train import train
from benchmarks.membership_inference import TESTS, Trials, compute_aucs, project_trials
from benchmarks.real_scanners import tasks
from benchmarks.result_store import print_markdown

# The task with both auxiliary columns, for which a site sends the most.
TASK = "atrophy"
SOURCE, *SITES = tasks.SCANNERS
MEMBER_COUNTS = {"london": 100, "novosibirsk": 36, "barcelona": 30}
TRIAL_COUNT, TRAINED_TRIAL_COUNT = 2000, 16
RUNTIME = create_runtime()

Rows = Iterator[tuple[str, str, Trials]]


def draw_members(scanner: str, trial_count: int) -> tuple[PreparedCohort, np.ndarray]:
    """Return a scanner's candidates, and which of them are in the cohort of each trial."""
    candidates, rng = tasks.draw_source(TASK, scanner, seed=0), np.random.default_rng(0)
    ranks = np.array([rng.permutation(len(candidates)) for _ in range(trial_count)])
    return candidates, ranks < MEMBER_COUNTS[scanner]


def iterate_cohorts(candidates: PreparedCohort, is_member: np.ndarray) -> Iterator[PreparedCohort]:
    return (candidates.subset(np.flatnonzero(mask)) for mask in is_member)


@cache
def train_base_model(preset: str) -> Bundle:
    return train(tasks.draw_source(TASK, SOURCE, seed=0), TrainSettings(preset=preset, priors=False), RUNTIME)


def audit_updates() -> Rows:
    base = train_base_model("morphometry")
    network, round_count = restore_network(base.manifest, base.tensors), round(1 / accountant.ROUND_FRACTION)
    multiplier = accountant.compute_noise_multiplier(
        accountant.DEFAULT_EPSILON, accountant.DEFAULT_DELTA, accountant.ROUND_FRACTION
    )
    for site in SITES:
        candidates, is_member = draw_members(site, TRIAL_COUNT)
        samples = make_labeled_samples(candidates, base.manifest)
        outputs = compute_auxiliary_outputs(RUNTIME.move_to_device(network), samples, RUNTIME)
        regressors = encode_regressors(network.tasks, encode_covariates(samples, network.tasks), outputs)
        contributions = np.array([compute_site_statistics(row[None], np.zeros(1, int)) for row in regressors])
        exact = np.tensordot(is_member, contributions, 1)
        sent = adapt_at_site(base, next(iterate_cohorts(candidates, is_member)), AdaptSettings(), RUNTIME)
        np.testing.assert_allclose(exact[0], sent.update[STATISTICS_KEY], atol=1e-3)
        noisy = np.array(
            [
                [privatize_update({STATISTICS_KEY: values}, multiplier)[STATISTICS_KEY] for values in exact]
                for _ in range(round_count)
            ]
        )
        for name, releases in {
            "Default update, one round": noisy[0],
            f"Default update, all {round_count} rounds of the budget": noisy.mean(0),
            "Default update without noise": exact,
        }.items():
            yield (
                name,
                site,
                Trials(contributions.reshape(len(samples), -1), releases.reshape(TRIAL_COUNT, -1), is_member),
            )


def audit_statistics() -> Rows:
    candidates, is_member = draw_members(SOURCE, TRIAL_COUNT)
    samples, classes = make_samples(candidates), (tasks.NEGATIVE, tasks.POSITIVE)
    descriptors = run_inference(compute_image_descriptors, samples, RUNTIME).astype(np.float64)
    ages = np.array([prepared.scan.age for prepared in candidates.scans])
    # The moments that the statistics estimate, and each candidate's part in them.
    variables = np.column_stack([descriptors, ages])
    mean, std, pairs = variables.mean(0), variables.std(0), np.triu_indices(descriptors.shape[1], 1)
    z_scores = (variables - mean) / std
    is_female = [prepared.scan.sex == "F" for prepared in candidates.scans]
    percentiles = np.column_stack([ages > np.percentile(ages, q) for q in (5, 95)])
    first, second = z_scores[:, pairs[0]], z_scores[:, pairs[1]]
    correlation_parts = first * second - (first * second).mean(0) * (first**2 + second**2) / 2
    parts = np.column_stack(
        [z_scores, z_scores**2 / 2, is_female, tasks.get_labels(candidates), percentiles, np.zeros(len(ages))]
    )

    def encode_statistics(cohort: PreparedCohort, profile: DescriptorProfile) -> np.ndarray:
        population, age = describe_population(cohort, classes), find_tasks(cohort, ["age"])[0]
        covariance = np.linalg.inv(profile.precision)
        return np.concatenate(
            [
                (np.array([*profile.centre, age.mean]) - mean) / std,
                np.log(np.array([*profile.spread, age.scale]) / std),
                [population.female_fraction, population.class_fractions[1]],
                np.array(population.age_range) / std[-1],
                [np.log(covariance[0, 0])],
                covariance[pairs] / covariance[0, 0],
            ]
        )

    shipped, exact = [], []
    for mask, cohort in zip(is_member, iterate_cohorts(candidates, is_member), strict=True):
        shipped.append(encode_statistics(cohort, fit_source_profile(descriptors[mask], cohort)))
        exact.append(
            encode_statistics(cohort, fit_descriptor_profile(descriptors[mask], np.arange(len(cohort))))
        )
    # The shipped profile has no correlations.
    yield (
        "Source statistics of a default bundle",
        SOURCE,
        Trials(parts, np.array(shipped)[:, : parts.shape[1]], is_member),
    )
    yield (
        "The same with an exact profile",
        SOURCE,
        Trials(np.hstack([parts, correlation_parts]), np.array(exact), is_member),
    )
    volumes = np.array([prepared.load_volume().ravel() for prepared in candidates.scans], dtype=np.float32)
    volumes -= volumes.mean(0)
    gram = volumes @ volumes.T
    yield (
        "Mean brain of a neural preset",
        SOURCE,
        project_trials(gram, is_member @ gram / MEMBER_COUNTS[SOURCE], is_member),
    )


def audit_weights() -> Rows:
    """A candidate's vector is the gradient of the squared loss at zero weights: its targets times its features."""
    candidates, is_drawn = draw_members(SOURCE, TRAINED_TRIAL_COUNT)
    models = [train(cohort, runtime=RUNTIME) for cohort in iterate_cohorts(candidates, is_drawn)]
    network = RUNTIME.move_to_device(restore_network(models[0].manifest, models[0].tensors))
    samples = make_labeled_samples(candidates, models[0].manifest)
    features = run_inference(lambda volumes: network.encoder(volumes).flatten(1), samples, RUNTIME)
    features -= features.mean(0)
    targets = stats.zscore(np.hstack([np.eye(2)[samples.labels], encode_covariates(samples, network.tasks)]))
    products, is_member = [], []
    for model in models:
        weights = np.vstack([model.tensors["diagnosis.weight"], model.tensors["auxiliary.weight"]])
        products.append((targets * (features @ weights.T) / np.linalg.norm(weights, axis=1)).sum(1))
        is_member.append(
            np.isin(candidates.split_groups, list(find_training_participants(model, candidates)[0]))
        )
    card_aucs = [model.manifest.metrics["membership_auc"] for model in models]
    name = f"Weights of a default bundle, whose card states {np.mean(card_aucs):.2f} on average"
    gram = (targets @ targets.T) * (features @ features.T)
    yield name, SOURCE, project_trials(gram, np.array(products), np.array(is_member))


def audit_paper_method() -> Rows:
    base, site = train_base_model("compact"), SITES[0]
    candidates, is_member = draw_members(site, TRAINED_TRIAL_COUNT)
    network = RUNTIME.move_to_device(restore_network(base.manifest, base.tensors))
    parameters, gradients = dict(network.encoder.blocks.named_parameters(prefix="blocks")), []
    for index in range(len(candidates)):
        (batch,) = iterate_batches(make_samples(candidates.subset([index]), network.tasks), RUNTIME)
        loss = compute_auxiliary_loss(
            network, network.auxiliary(network.encoder(batch.inputs)), batch.targets
        )
        values = torch.autograd.grad(loss, list(parameters.values()))
        gradients.append(-torch.cat([value.flatten() for value in values]).cpu().numpy())
    changes, encoder = [], base.get_weights("encoder")
    for cohort in iterate_cohorts(candidates, is_member):
        update = adapt_at_site(base, cohort, AdaptSettings(method="paper"), RUNTIME).update
        changes.append(np.concatenate([(update[name] - encoder[name]).ravel() for name in parameters]))
    vectors = np.array(gradients, dtype=np.float64)
    yield (
        "Encoder of method `paper`",
        site,
        project_trials(vectors @ vectors.T, changes @ vectors.T, is_member),
    )


def format_auc(aucs: np.ndarray) -> str:
    return f"{aucs.mean():.3f} ± {stats.t.ppf(0.975, len(aucs) - 1) * stats.sem(aucs):.3f}"


def main() -> None:
    audits = {
        "updates": audit_updates,
        "statistics": audit_statistics,
        "weights": audit_weights,
        "paper": audit_paper_method,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(audits), help="default: all")
    tune_process()
    rows = (
        [
            name,
            f"{scanner.title()}, {trials.is_member.sum(1).mean():.0f} of {trials.is_member.shape[1]}",
            len(trials.releases),
            *(format_auc(compute_aucs(test(trials), trials.is_member)) for test in TESTS.values()),
        ]
        for part in parser.parse_args().parts
        for name, scanner, trials in audits[part]()
    )
    print_markdown(["Release", "Members", "Trials", *TESTS], rows)


if __name__ == "__main__":
    main()
