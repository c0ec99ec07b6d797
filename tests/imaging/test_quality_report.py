import numpy as np

from attune.cohort.options import DataOptions
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe
from attune.workflows.preprocess import preprocess
from benchmarks import preprocess_heads as heads
from tests.support.browser import assert_opens_cleanly

GRID, PREPROCESSED = Recipe(), DataOptions(preprocessed=True)


def test_quality_page_sorts_by_quality_and_escapes_names(tmp_path, aligned_directory, make_brain):
    heads.save_volume(
        Volume(np.roll(make_brain(4).data, 1, axis=1), GRID.affine),
        aligned_directory / "poor<script>scan.nii",
    )
    heads.save_volume(Volume(make_brain(5).data[:, ::-1], GRID.affine), aligned_directory / "reversed.nii")
    report = preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED).report
    assert_opens_cleanly(report)
    page = report.read_text()
    order = [page.index(f"<b>sub-{name}") for name in ("reversed", "poor&lt;script&gt;", "001")]
    assert order == sorted(order)
    assert "<script>" not in page
    assert page.count("<figure>") == 5
