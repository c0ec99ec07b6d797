"""Command sequences on the extracted fixtures. Each returns the outputs that it observed, by command.

tests/fixtures/v1/generate.py runs them with release 0.1.0 to record the snapshots, and the tests run them
with the installed code. Text in parentheses after a command distinguishes several calls of it.
"""

import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from unittest.mock import patch

from tests.compatibility.support import (
    TIMEOUT_SECONDS,
    invoke_command,
    relocate_homes,
    relocate_open_round,
    run_json_command,
    wait_for_state,
    wait_until,
)


def read_probabilities(csv_file):
    with csv_file.open(encoding="utf-8-sig", newline="") as file:
        return {
            f"{row['participant_id']}/{row['session_id']}/{column}": float(value)
            for row in csv.DictReader(file)
            for column, value in row.items()
            if column.startswith("p_")
        }


def read_config_keys(config_file):
    """Return the keys that are set, and those that are listed as `# key =`."""
    return set(re.findall(r"^(?:# )?(\w+) =", config_file.read_text(), re.MULTILINE))


def run_local_commands(root):
    """Every command with --json that needs no home, `demo` excepted."""
    output_directory = root / "local-output"
    source, site, test = (root / "study" / name for name in ("source", "site", "test"))
    base, priors, atlas = (
        root / "bundles" / f"compact-{name}.attune" for name in ("base", "priors", "atlas")
    )
    trained, explanations = output_directory / "trained.attune", output_directory / "explanations"
    outputs = {}

    def record_output(command, *arguments, out=None):
        options = ["--out", output_directory / out] if out else []
        outputs[f"attune {command}"] = run_json_command("attune", command, *arguments, *options)

    counts = ["--source-scans", 2, "--site-scans", 2, "--test-scans", 2]
    record_output("simulate", *counts, "--voxel-size", 8, out="study")
    record_output("check", site)
    record_output("preprocess", site, "--voxel-size", 8, out="derivative")
    record_output("train", source, "--voxel-size", 16, "--epochs", 8, "--priors", out=trained.name)
    # The band under 1 year is empty, so only one subgroup is trained.
    record_output("finetune", trained, source, "--by", "age", "--edge", 1, out="finetuned.attune")
    record_output("adapt", base, "--site", site, "--source", source, "--epochs", 1, out="adapted.attune")
    training_options = ["--voxel-size", 16, "--epochs", 1, "--folds", 2]
    record_output("compare", "--source", source, "--site", test, "--method", "SrcOnly", *training_options)
    record_output("predict", base, test, out="predictions.csv")
    record_output("evaluate", base, test)
    record_output("explain", atlas, test, out=explanations.name)
    record_output("pathology", explanations, root / "study" / "grades.csv", out="pathology")
    record_output("priors", priors, out="priors")
    record_output("tsne", base, "--source", source, "--site", test, "--no-adapt", out="tsne.html")
    return {"json": outputs}


def run_demo(root):
    options = ["--source-scans", 120, "--site-scans", 32, "--test-scans", 12, "--voxel-size", 8, "--seed", 7]
    # A child process, because `demo` installs a signal handler.
    command = [sys.executable, "-m", "attune_server", "demo", *map(str, options), "--json"]
    stdout = subprocess.check_output([*command, "--out", root / "demo"], timeout=2 * TIMEOUT_SECONDS)
    return {"json": {"attune demo": json.loads(stdout)}}


def read_offline_state(homes):
    """The output of the commands that read stored state without a daemon."""
    outputs = {}
    for name, home in homes.items():
        commands = ["audit verify", "audit show"]
        if home.program == "attune":
            commands += ["model list", "model show north"]
        else:
            commands += ["audit show --all", "models"]
        for command in commands:
            outputs[f"{home.program} {command} ({name})"] = home.run_json_command(*command.split())
    return outputs


def read_coordinator_state(coordinator):
    """What a running coordinator reports of its stored state, before any site has connected."""
    status = coordinator.run_json_command("status")
    return {
        "attune status": {key: status[key] for key in ("federation", "sites_enrolled", "open_rounds")},
        "attune site list": coordinator.run_json_command("site", "list"),
        "attune round list": coordinator.run_json_command("round", "list"),
    }


def run_after_round(root):
    """Open the homes that were stored after round 2, then complete round 3 and cancel round 4."""
    homes = relocate_homes(root, "after-round")
    coordinator, site, snapshot = homes["coordinator"], homes["north"], root / "after-round"
    study, predictions = root / "study", root / "north-predictions.csv"
    stored, outputs = read_offline_state(homes), {}
    # The evaluation of a `compact` model has no privacy bound. Release 0.1.0 ignores the variable.
    allow_exact_scores = {"ATTUNE_SITE_ALLOW_UNBOUNDED": "true"}

    def record_output(home, command, *arguments, note=""):
        key = f"{home.program} {command}" + (f" ({note})" if note else "")
        outputs[key] = home.run_json_command(*command.split(), *arguments)
        return outputs[key]

    def join_federation(name):
        arguments = [snapshot / f"{name}.invite", "--data", study / "site", "--home", root / f"new-{name}"]
        return asdict(invoke_command("attune-site", "join", *arguments))

    round_options = [root / "bundles" / "compact-base.attune", "--source", study / "source", "--detach"]
    round_options += ["--site", "north", "--epochs", 1, "--seed", 3]
    with coordinator.start_process("serve"):
        wait_until(coordinator.is_ready)
        stored |= read_coordinator_state(coordinator)
        with site.start_process("run"):
            wait_until(site.is_ready)
            status = record_output(site, "status", note="after a round")
            stored["attune-site status"] = {
                key: status[key] for key in ("site", "active_model", "drift", "job")
            }
            record_output(site, "predict", study / "scans", "--out", predictions)

            record_output(coordinator, "round start", *round_options)
            # The stored config.toml sets approve_results.
            wait_for_state(coordinator, "north", "result_approval")
            record_output(site, "status", note="result approval")
            metrics = {home.program: home.scrape_metrics() for home in (coordinator, site)}
            site.run_command("status")
            site.run_command("approve")
            wait_for_state(coordinator, "north", "delivered")
            for home in (coordinator, site):
                metrics[home.program] |= home.scrape_metrics()

            with patch.dict(os.environ, allow_exact_scores):
                record_output(site, "evaluate", study / "test", "--share")
            record_output(site, "explain", study / "scans", "--out", root / "north-explanations")
            for command in ("check", "models", "doctor", "audit verify"):
                record_output(site, command)
            for command in ("status", "site list", "round status", "round list", "model list", "doctor"):
                record_output(coordinator, command)
            record_output(coordinator, "model show", "north")
            record_output(coordinator, "audit verify")
        # Stored entries would match the snapshot whatever the installed code writes, so they are left out.
        for name, command in (("coordinator", "audit show"), ("north", "audit show --all")):
            key = f"{homes[name].program} {command}"
            outputs[key] = homes[name].run_json_command(*command.split())[len(stored[f"{key} ({name})"]) :]
        coordinator.run_json_command("round", "start", *round_options)
        record_output(coordinator, "round cancel")
        joins = {name: join_federation(name) for name in ("north", "south")}
    return {
        "stored": stored,
        "json": outputs,
        "metrics": metrics,
        "probabilities": read_probabilities(predictions),
        "joins": joins,
    }


def run_mid_round(root):
    """Open the homes that were stored during round 3, and let both sites complete it."""
    homes = relocate_homes(root, "mid-round")
    coordinator, east, west = (homes[name] for name in ("coordinator", "east", "west"))
    relocate_open_round(root, coordinator)
    stored = read_offline_state(homes)
    with coordinator.start_process("serve"), east.start_process("run"), west.start_process("run"):
        wait_until(coordinator.is_ready)
        for name in ("east", "west"):
            wait_for_state(coordinator, name, "delivered")
        completed_round = coordinator.run_json_command("round", "status")
    return {
        "stored": stored,
        "round": completed_round,
        "final": read_offline_state(homes),
    }
