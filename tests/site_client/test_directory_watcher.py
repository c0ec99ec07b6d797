import hashlib
import json
import math
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.errors import ArgumentError, DivergenceError
from attune.imaging.dataset import scan_preparation
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.errors import ScanRejectedError
from attune.training.runtime import create_runtime
from attune.workflows.predict import predict
from attune_site.config import load_site_config
from attune_site.inference import arrivals, directory_watcher, watch_state
from attune_site.inference.directory_watcher import DirectoryWatcher, prepare_output_directory
from tests.support.in_process_federation import InProcessFederation
from tests.support.in_process_site import activate_model
from tests.support.simulated_study import RECIPE

VALID_NAMES = ["sub-a_T1w.nii.gz", "sub-b_T1w.nii.gz", "sub-c/anat/sub-c_T1w.nii.gz"]
# The start of each one's `reason`.
INVALID_NAMES = {
    "sub-d_T1w.nii.gz": "blank",
    "sub-e_T1w.nii.gz": "unreadable",
    "sub-f_FLAIR.nii.gz": "not_t1",
}
NAMES = [*VALID_NAMES, *INVALID_NAMES]
# Functions after which the process can fail: the CSV is written, the state is saved, the CSV is published.
FAILURE_POINTS = {
    "written": (directory_watcher, "write_predictions"),
    "saved": (watch_state, "save_record"),
    "published": (directory_watcher, "monitor_drift"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, study):
    home = InProcessFederation(tmp_path_factory.mktemp("watch"), study).add_site().home
    activate_model(home, Bundle.load(study.model))
    return home


@pytest.fixture(scope="module")
def contents(tmp_path_factory, study):
    paths, blank_path = (
        sorted(study.south.rglob("*.nii.gz")),
        tmp_path_factory.mktemp("blank") / "blank.nii.gz",
    )
    image = nib.load(paths[0])
    nib.save(nib.Nifti1Image(np.zeros(image.shape, np.float32), image.affine), blank_path)
    first, second, third, flair = (path.read_bytes() for path in paths[:4])
    return dict(zip(NAMES, [first, second, third, blank_path.read_bytes(), first[:3000], flair], strict=True))


class WatchScenario:
    """A watcher, a sender that copies scans, and a consumer that removes each CSV."""

    def __init__(self, home, directory, contents):
        self.home, self.contents = home, contents
        self.inbox, self.output = directory / "inbox", directory / "output"
        self.inbox.mkdir()
        prepare_output_directory(self.inbox, self.output)
        self.started, self.completed, self.unreadable, self.rows = set(), set(), set(), []
        self.restart()

    def restart(self):
        config, runtime = load_site_config(self.home), create_runtime("cpu")
        self.watcher = DirectoryWatcher(
            self.home, config, self.inbox, self.output, DataOptions(), runtime, math.inf
        )

    def copy(self, name, fraction=1):
        if name not in self.completed:
            content, path = self.contents[name], self.inbox / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content[: int(len(content) * fraction)])
            self.started.add(name)
            self.completed |= {name} if fraction == 1 else set()

    def change_metadata(self, kind):
        for path in (self.inbox / name for name in self.started):
            if kind == "chmod":
                path.chmod(path.stat().st_mode ^ stat.S_IRGRP)
            elif kind == "touch":
                os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))
            else:  # a new inode, as after a remount or a restore
                shutil.copy2(path, self.output.with_name("copy")).replace(path)

    def toggle_read_error(self, name):
        self.unreadable ^= {name}

    def add_stray_table(self):
        (self.inbox / f"notes-{len(self.started)}.csv").write_text("remark,author\ncall back,AB\n")

    def damage_drift_state(self):
        (self.home.root / "drift.json").write_text("{")

    def poll_while_unmounted(self):
        unmounted = self.inbox.rename(self.inbox.with_name("unmounted"))
        self.inbox.mkdir()
        self.poll()
        unmounted.replace(self.inbox)
        # A file that reappears with a new modification time would count as sent again.
        self.poll()

    def poll(self, count=1):
        read_scan = scan_preparation.read_scan

        def read_scan_or_fail(scan, *arguments, **keywords):
            if str(scan.path.relative_to(self.inbox)) in self.unreadable:
                raise ScanRejectedError("unreadable", "Input/output error")
            return read_scan(scan, *arguments, **keywords)

        with patch.object(scan_preparation, "read_scan", read_scan_or_fail):
            for _ in range(count):
                self.watcher.poll_directory()
        for path in sorted(self.output.glob("*.csv")):
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
            self.rows += pd.read_csv(path).to_dict("records")
            path.unlink()

    def poll_with_failure(self, point, is_crash):
        module, name = FAILURE_POINTS[point]
        original = getattr(module, name)

        def call_then_fail(*arguments):
            original(*arguments)
            raise InterruptedError

        with patch.object(module, name, call_then_fail), suppress(InterruptedError):
            self.poll(2)
        if is_crash:
            self.restart()

    def expire_retries(self):
        self.watcher.retry_seconds = 0
        self.poll(3)

    @property
    def reported_names(self):
        return sorted(str(Path(row["path"]).relative_to(self.inbox)) for row in self.rows)


@pytest.fixture
def scenario(home, tmp_path, contents):
    return WatchScenario(home, tmp_path, contents)


ACTIONS = st.one_of(
    st.tuples(st.just("copy"), st.sampled_from(NAMES)),
    st.tuples(st.just("copy"), st.sampled_from(NAMES), st.sampled_from([0, 0.01, 0.5, 0.9])),
    st.tuples(st.just("poll"), st.integers(1, 2)),
    st.tuples(st.just("poll_with_failure"), st.sampled_from(list(FAILURE_POINTS)), st.booleans()),
    st.tuples(st.just("toggle_read_error"), st.sampled_from(NAMES)),
    st.tuples(st.just("change_metadata"), st.sampled_from(["chmod", "touch", "inode"])),
    st.tuples(st.sampled_from(["restart", "add_stray_table", "damage_drift_state", "poll_while_unmounted"])),
)


@seed(1)
@settings(max_examples=int(os.environ.get("ATTUNE_TEST_EXAMPLES", 40)), deadline=None, database=None)
@example([("copy", NAMES[0]), ("poll_with_failure", "written", True)])
@example([("copy", NAMES[0]), ("poll_with_failure", "saved", True)])
@example([("copy", NAMES[0]), ("poll_with_failure", "saved", False)])
@example([("copy", NAMES[0]), ("poll_with_failure", "published", True)])
@example([("copy", NAMES[0]), ("poll", 2), ("change_metadata", "chmod")])
@example([("copy", NAMES[0]), ("poll", 2), ("poll_while_unmounted",), ("change_metadata", "touch")])
@example([("copy", NAMES[0]), ("toggle_read_error", NAMES[0]), ("poll", 2)])
@example([("add_stray_table",), ("damage_drift_state",), ("copy", NAMES[0], 0.5), ("poll", 2)])
@given(st.lists(ACTIONS, min_size=8, max_size=30))
def test_each_arrival_gets_exactly_one_row(home, tmp_path_factory, contents, actions):
    scenario = WatchScenario(home, tmp_path_factory.mktemp("scenario"), contents)
    for method, *arguments in actions:
        getattr(scenario, method)(*arguments)
    for name in list(scenario.started):
        scenario.copy(name)
    scenario.unreadable.clear()
    scenario.expire_retries()
    scenario.restart()
    scenario.expire_retries()

    assert scenario.reported_names == sorted(scenario.started)
    for row in scenario.rows:
        if reason := INVALID_NAMES.get(Path(row["path"]).name):
            assert (row["status"], row["reason"].split(":")[0]) == ("rejected", reason)
        else:
            assert row["status"] != "rejected"
    assert not list(scenario.output.glob("*.unpublished"))


def test_rows_match_predict(scenario, study):
    for name in VALID_NAMES:
        scenario.copy(name)
    scenario.poll()
    assert scenario.rows == []
    scenario.poll()
    model, rows = Bundle.load(study.model), pd.DataFrame(scenario.rows).sort_values("participant_id")
    expected = predict(model, open_cohort(study.south, RECIPE).subset(range(3)))
    assert (list(rows.participant_id), set(rows.model_id)) == (["sub-a", "sub-b", "sub-c"], {model.id})
    assert rows.filter(regex="^p_").to_numpy() == pytest.approx(expected.probabilities, abs=1e-4)


@pytest.mark.parametrize("change", ["new content", "removed and sent again"])
def test_replaced_file_is_new_arrival(scenario, contents, change):
    name, path = NAMES[0], scenario.inbox / NAMES[0]
    scenario.copy(name)
    scenario.poll(2)
    if change == "removed and sent again":
        path.unlink()
        scenario.poll()
    path.write_bytes(contents[NAMES[1] if change == "new content" else name])
    scenario.poll(3)
    assert scenario.reported_names == [name, name]


def test_scan_that_cannot_be_scored_does_not_block_others(scenario, monkeypatch):
    def predict_or_diverge(model, cohort, runtime):
        if any(item.scan.participant_id == "sub-a" for item in cohort.scans):
            raise DivergenceError("not finite")
        return predict(model, cohort, runtime)

    monkeypatch.setattr(arrivals, "predict", predict_or_diverge)
    for name in NAMES[:2]:
        scenario.copy(name)
    scenario.expire_retries()
    assert {row["participant_id"]: row["status"] == "rejected" for row in scenario.rows} == {
        "sub-a": True,
        "sub-b": False,
    }


def test_version_1_state_is_honored(scenario):
    for name in NAMES[:2]:
        scenario.copy(name)
    path = scenario.inbox / NAMES[0]
    status = path.stat()
    identity = ascii([(str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)])
    stamp = hashlib.sha256(identity.encode()).hexdigest()[:32]
    (scenario.output / ".handled.json").write_text(json.dumps({"version": 1, "stamps": [stamp]}))
    for _ in range(2):
        scenario.restart()
        scenario.poll(2)
        scenario.change_metadata("chmod")
    assert scenario.reported_names == [NAMES[1]]


def test_output_directory_inside_input_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="inside"):
        prepare_output_directory(tmp_path, tmp_path / "output")
