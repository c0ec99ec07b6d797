from types import SimpleNamespace

import pandas as pd
import pytest

from tests.support.in_process_site import update_site_config
from tests.support.process_cluster import ProcessCluster, wait_until


@pytest.mark.slow
def test_site_explains_after_round_with_priors_model(model, model_file, study, tmp_path):
    with ProcessCluster(
        tmp_path, SimpleNamespace(model=model_file, source=study.directory / "source")
    ) as cluster:
        cluster.start_coordinator()
        site = cluster.add_site("north", study.directory / "site").start()
        update_site_config(site.home, min_participants=20)
        wait_until(lambda: cluster.coordinator.get_status().sites_online)
        (job,) = cluster.start_round(wait=True)["sites"]
    assert job["state"] == "delivered", job["reason"]
    assert site.load_active_model().manifest.priors == model.manifest.priors
    explained = site.run_json("explain", "--out", tmp_path / "why")
    assert (explained["model"], explained["scans"]) == (job["model"], 24)
    assert set(pd.read_csv(explained["regions"])["name"]) == {
        region.name for region in model.manifest.regions
    }
