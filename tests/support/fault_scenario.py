"""Stops a round of real daemons in a chosen phase, so that a test can inject a fault there."""

from dataclasses import replace

from attune.bundle.serialization import Bundle, deserialize_weights
from attune.imaging.dataset.builder import open_cohort
from attune.schema.settings import AdaptSettings
from attune.training.runtime import create_runtime
from attune.utils.hashing import compute_sha256
from attune.workflows.adapt import adapt_at_site, assemble_site_model, refit_on_source
from attune_site.privacy.ledger import PrivacyLedger
from tests.support.fault_proxy import FaultProxy
from tests.support.in_process_site import update_site_config
from tests.support.process_cluster import wait_until
from tests.support.simulated_study import RECIPE


class FaultScenario:
    """A site that connects through a `FaultProxy`, and a healthy site that connects directly."""

    def __init__(self, cluster):
        self.cluster, self.proxy, self.round_count = cluster, FaultProxy(cluster.port), 0
        cluster.start_coordinator()
        self.site = cluster.add_site("north", cluster.study.north, "--proxy", self.proxy.url)
        self.healthy_site = cluster.add_site("south", cluster.study.south)
        for site in cluster.sites:
            update_site_config(site.home, max_rounds_per_day=1000, allow_unbounded=True)
        self.previous_model_id = None

    def start_round(self, phase, *, with_healthy_site):
        """Start a round and block the site's job in the middle of `phase` until `clear_faults`."""
        cluster, site = self.cluster, self.site
        self.round_count += 1
        # A budget covers six rounds, unless it keeps growing.
        update_site_config(site.home, epsilon_budget=min(0.05 * 1.25**self.round_count, 100))
        # Only the update of `paper` is large enough to be interrupted.
        self.settings = AdaptSettings(epochs=2, method="paper" if phase == "uploading" else "attune")
        self.previous_model = site.load_active_model() if self.previous_model_id else None
        # Each round has a new base model, so that it is transferred.
        base, base_file = Bundle.load(cluster.study.model), cluster.directory / "base.attune"
        self.base = base.with_manifest(metrics=base.manifest.metrics | {"round": float(self.round_count)})
        self.base.save(base_file)
        daemon, step = {
            "adapting": (site, "adapt_at_site"),
            "refitting": (cluster.coordinator, "refit_on_source"),
            "checking": (site, "assemble_site_model"),
            "charged": (site, "adapt_at_site"),
            "delivering": (site, "adapt_at_site"),
        }.get(phase, (None, None))
        if daemon:
            daemon.close_gate(step)
        else:
            self.proxy.drop_during_burst("down" if phase == "shipping" else "up", 20_000)
        self.with_healthy_site = with_healthy_site
        if with_healthy_site:
            self.healthy_site.close_gate("adapt_at_site")  # so that it completes its job during the fault
        arguments = [base_file, "--source", cluster.study.source, "--epochs", 2, "--detach"]
        arguments += ["--method", self.settings.method]
        cluster.coordinator.run(
            "round", "start", *arguments, *([] if with_healthy_site else ["--site", "north"])
        )
        if daemon:
            daemon.wait_at_gate(step)
        if phase == "delivering":
            self.proxy.drop_during_burst("down", 1500)
            site.open_gates()
        if phase in ("shipping", "uploading", "delivering"):
            wait_until(lambda: self.proxy.is_dropping)
        if phase == "charged":
            self.proxy.is_dropping = True
            site.open_gates()
            wait_until(lambda: site.get_status().job.phase == "adapted")
        elif phase != "uploading":
            cluster.wait_for_state(site, phase)

    def assert_other_site_completes(self):
        """Call during the fault. Also checks that the faulty site's previous model is still active."""
        if self.with_healthy_site:
            self.healthy_site.open_gates()
            self.cluster.wait_for_state(self.healthy_site, "delivered")
        if self.previous_model_id:
            assert self.site.load_active_model().id == self.previous_model_id

    def clear_faults(self):
        self.proxy.restore_connection()
        for daemon in (self.cluster.coordinator, self.site):
            daemon.open_gates()

    def replay_round(self, update):
        """Return the model of an undisturbed round in which the site sends `update`."""
        study, base, settings, runtime = self.cluster.study, self.base, self.settings, create_runtime()
        site_cohort = open_cohort(study.north, RECIPE, labels=False)
        adapted = adapt_at_site(base, site_cohort, settings, runtime)
        if settings.method == "attune":
            adapted = replace(adapted, update=update)
        refit = refit_on_source(base, adapted.update, open_cohort(study.source, RECIPE), settings, runtime)
        return assemble_site_model(
            base, settings, adapted, refit, site_cohort, runtime, previous=self.previous_model
        )

    def assert_round_completes(self, expected_attempt=1):
        job, home = self.cluster.wait_for_state(self.site, "delivered"), self.site.home
        model, round_number = self.site.load_active_model(), job["round"]
        self.previous_model_id = model.id
        update = self.cluster.coordinator.home.get_encoder_file(round_number, "north").read_bytes()
        expected_id = (
            self.replay_round(deserialize_weights(update)).with_manifest(salt=model.manifest.salt).id
        )
        assert (job["model"], model.id, job["attempt"]) == (expected_id, expected_id, expected_attempt)

        sent_digests = {
            entry.details["encoder"]["sha256"]
            for entry in home.open_audit_log().find_entries("sent")
            if entry.details.get("encoder") and entry.details["report"]["round"] == round_number
        }
        charges = [
            charge.sha256
            for charge in PrivacyLedger(home).load_state().charges
            if charge.round == round_number
        ]
        assert sent_digests == {compute_sha256(update)}
        assert charges == (list(sent_digests) if self.settings.method == "attune" else [])
        assert self.site.home.open_audit_log().verify()
        assert self.cluster.coordinator.home.open_audit_log().verify()
