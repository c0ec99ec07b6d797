"""What a reader of a scan's page sees."""

import base64
import datetime
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

from attune.cohort.records import Scan
from attune.explain.evidence import compute_evidence
from attune.explain.explainer import Explanation
from attune.explain.visit_order import compare_visits
from attune.reports.explanation import ExplanationPages, Visit
from attune.workflows.explain import explain
from attune.workflows.predict import predict
from tests.explain.conftest import GRID
from tests.support.browser import assert_opens_cleanly
from tests.support.factories import CPU
from tests.workflows.cohort_edits import edit_scans

# In the left temporal lobe, at MNI (−40, −20, −14).
MARKER_INDEX = (7, 14, 8)


def read_text(path):
    """Return the text of a page without its markup."""
    return " ".join(
        html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", path.read_text(), flags=re.S)).split()
    )


def read_images(path):
    contents = re.findall(r"data:image/jpeg;base64,([^\"]*)", path.read_text())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(content))), int) for content in contents]


def find_red_pixels(image):
    return image[..., 0] - image[..., 2] > 100


def make_marker_explanation(scan, strength, probabilities=(0.2, 0.8)):
    shap = np.zeros((2, *GRID.shape), np.float32)
    shap[(slice(None), *MARKER_INDEX)] = -strength, strength
    return Explanation(scan, np.array(probabilities), np.full(2, 0.5), shap, None)


@pytest.mark.parametrize(("orientation", "first_side"), [("radiological", "R"), ("neurological", "L")])
def test_left_marker_appears_on_side_labeled_left(ridge_model, source, tmp_path, orientation, first_side):
    scan, (row,) = source.scans[0], predict(ridge_model, source.subset([0]), CPU).rows
    pages = ExplanationPages(tmp_path, ridge_model, [Visit(scan.scan, row, "scan.html")], None, orientation)
    pages.write_scan_page(0, make_marker_explanation(scan, 0.2))
    pages.write_index_page("index.html", [], [])
    for page in (tmp_path / "scan.html", tmp_path / "index.html"):
        labels = re.findall(r'class="side" style="left: (\d+)%">(\w)', page.read_text())[:6]
        is_red = find_red_pixels(read_images(page)[0])
        percents = 100 * np.flatnonzero(is_red.any(0)) / is_red.shape[1]
        assert [side for _, side in labels[2::2]] == [first_side] * 2
        for pair in (labels[2:4], labels[4:]):
            positions = {side: int(position) for position, side in pair}
            marker = percents[
                (percents > min(positions.values())) & (percents < max(positions.values()))
            ].mean()
            assert abs(marker - positions["L"]) < abs(marker - positions["R"]) / 2


def test_command_defaults_to_radiological_orientation(run_cli, explained, model_file, study, tmp_path):
    scan_path = next((study.directory / "test").glob("sub-test0001/anat/*.nii.gz"))
    run_cli("explain", model_file, scan_path, "--preprocessed", "--neurological", "--out", tmp_path / "why")
    assert "in radiological orientation" in read_text(explained / "index.html")
    assert "1 scan, in neurological orientation" in read_text(tmp_path / "why/index.html")


def test_color_does_not_depend_on_prediction_or_on_peak(ridge_model, source):
    scan, manifest = source.scans[0], ridge_model.manifest
    (patient,) = compute_evidence(make_marker_explanation(scan, 0.2), manifest, 3)
    (control,) = compute_evidence(make_marker_explanation(scan, 0.02, (0.9, 0.1)), manifest, 3)
    assert patient.legend == control.legend
    assert (patient.legend.positive, patient.legend.negative) == ("AD", "CN")
    assert patient.levels[MARKER_INDEX] == pytest.approx(10 * control.levels[MARKER_INDEX])
    assert control.levels[MARKER_INDEX] > 0


def test_page_shows_date_scanner_accuracy_and_earlier_visits(ridge_model, source, tmp_path):
    cohort = edit_scans(
        source.subset(range(4)),
        participant_id=lambda index, _: ["sub-1", "sub-1", "sub-1", "sub-2"][index],
        session_id=lambda index, _: f"ses-{'abca'[index]}",
        date=lambda index, _: datetime.date([2024, 2022, 2026, 2020][index], 3, 4),
        scanner=lambda index, _: f"<i>Prisma {index}",
    )
    explain(ridge_model, cohort, tmp_path, CPU)
    page = tmp_path / "sub-1_ses-a/sub-1_ses-a.html"
    text = read_text(page)
    assert "Date 2024-03-04 Scanner <i>Prisma 0" in text
    assert f"Balanced accuracy {ridge_model.manifest.metrics['balanced_accuracy']:.0%} (95% interval" in text
    assert "Earlier visit Visit Date Scanner Result ses-b 2022-03-04 <i>Prisma 1" in text
    (link,) = re.findall(r'<a href="([^"]*)', page.read_text())
    assert (page.parent / link).resolve() == tmp_path / "sub-1_ses-b/sub-1_ses-b.html"
    assert "Earlier visit" not in read_text(page.parent / link)
    assert re.search(
        "Earlier visits .* ses-a .* ses-b ", read_text(tmp_path / "sub-1_ses-c/sub-1_ses-c.html")
    )


def test_out_of_distribution_scan_shows_no_diagnosis(ridge_model, source, tmp_path):
    profile = ridge_model.manifest.profile
    model = ridge_model.with_manifest(profile=profile.replace(centre=[value + 5 for value in profile.centre]))
    cohort = edit_scans(source.subset([0, 1]), participant_id=lambda *_: "sub-1")
    explain(model, cohort, tmp_path, CPU)
    pages = list(tmp_path.rglob("*.html"))
    assert len(pages) == 3
    for page in pages:
        text = read_text(page).partition("Model card")[0]
        assert "out of distribution" in text.lower()
        assert not re.search(r"\b(AD|CN)\b|%", text)
        assert max(np.ptp(image, axis=2).max() for image in read_images(page)) < 8


def test_regression_page_shows_estimate_and_interval(regression_model, source, tmp_path):
    (row,) = explain(regression_model, source.subset([0]), tmp_path, CPU).rows
    (page,) = tmp_path.glob("*/*.html")
    text = read_text(page)
    assert f"Estimated age: {row.estimate:.1f}" in text
    assert f"interval: {row.estimate_low:.1f} to {row.estimate_high:.1f}" in text
    assert "Mean absolute error" in text
    assert len(list(page.parent.glob("*_label-age_shap.nii.gz"))) == 2
    assert_opens_cleanly(page)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"session_id": "ses-m6"}, {"session_id": "ses-m12"}, -1),
        ({"session_id": "ses-pre"}, {"session_id": "ses-post"}, -1),
        ({"session_id": "ses-2", "age": 70}, {"session_id": "ses-1", "age": 71}, -1),
        ({"session_id": "ses-m12"}, {"session_id": "ses-y2"}, 0),
        ({"date": datetime.date(2020, 1, 1)}, {}, 0),
    ],
)
def test_compare_visits_without_two_dates(first, second, expected):
    scans = Scan("sub-1", **first), Scan("sub-1", **second)
    assert (compare_visits(*scans), compare_visits(*reversed(scans))) == (expected, -expected)
