"""A round on real brains, with sex as the class and age as the auxiliary task."""

import numpy as np
import pandas as pd
import pytest

from tests.support.process_cluster import ProcessCluster, run_command


@pytest.mark.slow
def test_round_on_real_brains_matches_local_adaptation(real_data, tmp_path):
    brains = real_data / "ixi_mni_2mm"
    participants = pd.read_csv(brains / "participants.tsv", sep="\t").sample(frac=1, random_state=0)
    participants["path"] = [
        brains / participant_id / "anat" / f"{participant_id}_T1w.nii.gz"
        for participant_id in participants.participant_id
    ]
    participants["diagnosis"] = participants.pop("sex")
    source, model, tables = tmp_path / "source.csv", tmp_path / "base.attune", {}
    participants[:101].to_csv(source, index=False)
    for name, rows in {"north": participants[101:141], "south": participants[141:]}.items():
        tables[name] = tmp_path / f"{name}.csv"
        rows.drop(columns="diagnosis").to_csv(tables[name], index=False)
    run_command("attune_server", "train", source, "--preprocessed", "--task", "age", "--out", model)

    inputs = [model, "--source", source, "--preprocessed", "--seed", 5]
    with ProcessCluster(tmp_path, None, gated=False) as cluster:
        cluster.start_coordinator()
        sites = [cluster.add_site(name, table, "--preprocessed").start() for name, table in tables.items()]
        round_ = cluster.coordinator.run_json("round", "start", *inputs)
    assert [job["state"] for job in round_["sites"]] == ["delivered", "delivered"]

    for site in sites:
        local_model, site_path, local_path = (
            tmp_path / f"{site.name}-{suffix}" for suffix in ("model.attune", "site.csv", "local.csv")
        )
        site.run("predict", "--out", site_path)
        run_command("attune_server", "adapt", *inputs, "--site", tables[site.name], "--out", local_model)
        run_command(
            "attune_server", "predict", local_model, tables[site.name], "--preprocessed", "--out", local_path
        )
        actual, expected = pd.read_csv(site_path), pd.read_csv(local_path)
        # The round's privacy noise changes only the offset and the temperature.
        columns = ["participant_id", "path", "unusual", "predicted_age"]
        pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=0.11, rtol=0)
        assert actual.p_M.corr(expected.p_M, method="spearman") > 0.999
        assert (actual.p_M - expected.p_M).abs().mean() < 0.1
        labels = participants.set_index("participant_id").diagnosis[actual.participant_id]
        accuracy = np.mean(actual.prediction.to_numpy() == labels.to_numpy())
        print(f"{site.name}: {len(actual)} predictions, {accuracy:.0%} correct")
        assert len(actual) >= 38
        assert accuracy > 0.65
