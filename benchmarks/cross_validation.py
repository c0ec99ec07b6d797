"""Five-fold cross-validation of the `compact` preset on the sex and age of real brains, beside linear models.

python -m benchmarks.cross_validation [SEED ...]
"""

import sys

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from attune.cohort.options import DataOptions
from attune.cohort.splits import assign_folds
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.records import PreparedCohort
from attune.schema.settings import TrainSettings
from attune.workflows.predict import predict
from attune.workflows.train import train
from benchmarks.cohorts import BRAINS_DIRECTORY, GRID, REPORTED_SEEDS, compute_interval


def cross_validate(cohort: PreparedCohort, seed: int) -> dict[str, float]:
    male = np.array([prepared.scan.label == "M" for prepared in cohort.scans])
    age = np.array([prepared.scan.age for prepared in cohort.scans])
    fold = assign_folds(cohort.split_groups, male.tolist(), 5, seed=seed)
    predicted_male, predicted_age = np.zeros_like(male), np.zeros_like(age)
    for index in range(5):
        model = train(
            cohort.subset(np.flatnonzero(fold != index)),
            TrainSettings(preset="compact", seed=seed, tasks=("age",)),
        )
        predictions = predict(model, cohort.subset(np.flatnonzero(fold == index)))
        predicted_male[fold == index], predicted_age[fold == index] = (
            np.array(predictions.labels) == "M",
            predictions.auxiliary_predictions["age"],
        )

    voxels = np.array([prepared.load_volume().ravel() for prepared in cohort.scans], dtype=np.float32)
    voxels, split = voxels[:, voxels.mean(0) > 0.1], PredefinedSplit(fold)
    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 6, 7)))
    return {
        "sex, Attune (%)": 100 * np.mean(predicted_male == male),
        "sex, logistic (%)": 100 * np.mean(cross_val_predict(logistic, voxels, male, cv=split) == male),
        "age, Attune (years)": np.abs(predicted_age - age).mean(),
        "age, ridge (years)": np.abs(cross_val_predict(ridge, voxels, age, cv=split) - age).mean(),
    }


def main() -> None:
    cohort = open_cohort(
        BRAINS_DIRECTORY, GRID, DataOptions(preprocessed=True, label_column="sex"), labels=True
    )
    runs = [cross_validate(cohort, int(seed)) for seed in sys.argv[1:] or REPORTED_SEEDS]
    print(f"{len(cohort)} brains")
    for name in runs[0]:
        values = [run[name] for run in runs]
        print("{}: {:.2f} ± {:.2f}".format(name, *compute_interval(values)), np.round(values, 2))


if __name__ == "__main__":
    main()
