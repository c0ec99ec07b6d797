import numpy as np
import pytest

from attune.explain.embedding import compute_tsne
from attune.workflows.tsne import TsneCohorts, plot_tsne
from tests.support.browser import assert_opens_cleanly
from tests.support.factories import CPU
from tests.workflows.cohort_edits import edit_scans


def test_compute_agreement_excludes_own_participant_and_unknown_categories():
    rng = np.random.default_rng(0)
    categories, participants = ["a", "b"] * 24, [f"p{row // 4}{row % 2}" for row in range(48)]
    embedding = compute_tsne(
        (rng.normal(size=(48, 5)) + 50 * (np.arange(48) % 2)[:, None]).astype(np.float32), 0
    )
    assert embedding.compute_agreement(categories, participants) == pytest.approx((1, 22 / 46))
    assert embedding.compute_agreement([None, None, *categories[2:]], participants)[0] == 1
    assert embedding.compute_agreement(participants, participants)[0] == 0
    assert embedding.compute_agreement(["a"] * 48, participants) is None


def test_tsne_command_shows_sites_mixing_after_adaptation(run_cli, model_file, study, tmp_path):
    cohorts = ["--source", study.directory / "source", "--site", study.directory / "site"]
    before, after = run_cli("tsne", model_file, *cohorts, "--out", tmp_path / "tsne.html")["views"]
    assert (before["priors"], before["adaptation"], after["adaptation"]) == (True, "before", "after")
    assert after["same_site"] < before["same_site"] - 0.05
    assert after["same_class"] > 0.75
    assert_opens_cleanly(tmp_path / "tsne.html")
    assert (tmp_path / "tsne.html").read_text().count("data:image/png") == 4


def test_tsne_groups_regression_labels_around_mean(regression_model, source, tmp_path):
    cohort = edit_scans(source.subset(range(30)), label=lambda _, scan: str(scan.age))
    cohorts = TsneCohorts(cohort.subset(range(20)), {"site": cohort.subset(range(20, 30))})
    (view,) = plot_tsne(
        {"age": regression_model}, lambda _: cohorts, tmp_path / "tsne.html", CPU, include_adapted=False
    )
    mean = regression_model.manifest.target.mean
    assert set(view.categories["class"]) == {f"age < {mean:g}", f"age ≥ {mean:g}"}
    assert view.agreement["class"].observed > view.agreement["class"].chance
