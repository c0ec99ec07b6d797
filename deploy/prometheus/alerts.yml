groups:
  - name: attune
    rules:
      - alert: AttuneDaemonDown
        expr: up{job=~"attune-.+"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#attunedaemondown

      - alert: AttuneSiteSilent
        expr: attune_coordinator_site_online == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Site {{ $labels.site }} is offline."
          runbook: docs/monitoring.md#attunesitesilent

      - alert: AttuneCoordinatorUnreachable
        expr: attune_site_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: This site cannot reach its coordinator.
          runbook: docs/monitoring.md#attunecoordinatorunreachable

      - alert: AttuneProtocolMismatch
        expr: attune_coordinator_site_protocol_mismatch == 1
        labels: { severity: warning }
        annotations:
          summary: "Site {{ $labels.site }} uses another protocol version than the coordinator."
          runbook: docs/monitoring.md#attuneprotocolmismatch

      # Approval states have a threshold of one day. AttuneSiteSilent covers offline sites.
      - alert: AttuneRoundStuck
        expr: |
          (
            time() - attune_coordinator_part_since_timestamp_seconds{state!~".+_approval"} > 3600
            or time() - attune_coordinator_part_since_timestamp_seconds > 86400
          )
          and ignoring (state) changes(attune_coordinator_part_progress_ratio[1h]) == 0
          and ignoring (state) attune_coordinator_site_online == 1
        labels: { severity: warning }
        annotations:
          summary: "Site {{ $labels.site }} makes no progress in state {{ $labels.state }}."
          runbook: docs/monitoring.md#attuneroundstuck

      - alert: AttuneRoundFailed
        expr: increase(attune_coordinator_parts_ended_total{state=~"failed|expired"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A site's job has {{ $labels.state }}."
          runbook: docs/monitoring.md#attuneroundfailed

      - alert: AttuneSiteJobFault
        expr: |
          increase(attune_site_failures_total{
            code=~"bad_data|bad_storage|crashed|data_unavailable|device_unavailable|diverged|out_of_memory"
          }[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A job at this site failed with code {{ $labels.code }}."
          runbook: docs/monitoring.md#attunesitejobfault

      - alert: AttuneAdaptationRejected
        expr: attune_coordinator_site_accepted == 0 or attune_site_accepted == 0
        labels: { severity: warning }
        annotations:
          summary: 'The latest model of {{ or $labels.site "this site" }} failed acceptance.'
          runbook: docs/monitoring.md#attuneadaptationrejected

      - alert: AttuneDrift
        expr: attune_site_drift_detected == 1 or attune_coordinator_site_drift_detected == 1
        labels: { severity: warning }
        annotations:
          summary: 'New scans at {{ or $labels.site "this site" }} differ from those that its model was adapted on.'
          runbook: docs/monitoring.md#attunedrift

      - alert: AttuneModelRolledBack
        expr: time() - attune_coordinator_site_last_rollback_timestamp_seconds < 86400
        labels: { severity: warning }
        annotations:
          summary: "Site {{ $labels.site }} has rolled back its model {{ $labels.name }}."
          runbook: docs/monitoring.md#attunemodelrolledback

      - alert: AttuneRoundRequested
        expr: attune_coordinator_site_round_requested == 1
        labels: { severity: info }
        annotations:
          summary: "Site {{ $labels.site }} requests a round."
          runbook: docs/monitoring.md#attuneroundrequested

      - alert: AttuneModelAwaitsApproval
        expr: attune_site_model_awaiting_approval == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "A new model for {{ $labels.name }} has awaited approval for a day."
          runbook: docs/monitoring.md#attunemodelawaitsapproval

      # With the default budget, this is the level after five of six rounds.
      - alert: AttunePrivacyBudgetLow
        expr: |
          attune_coordinator_site_epsilon_spent > 0.85 * attune_coordinator_site_epsilon_budget
          or attune_site_epsilon_spent > 0.85 * attune_site_epsilon_budget
        labels: { severity: info }
        annotations:
          summary: 'The privacy budget of {{ or $labels.site "this site" }} is more than 85% spent.'
          runbook: docs/monitoring.md#attuneprivacybudgetlow

      - alert: AttunePacsNotListening
        expr: attune_site_pacs_listening == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The DICOM receiver is not listening.
          runbook: docs/monitoring.md#attunepacsnotlistening

      - alert: AttunePacsBacklog
        expr: attune_site_pacs_oldest_queued_seconds > 3600
        labels: { severity: warning }
        annotations:
          summary: "A study has waited for {{ $labels.queue }} for over an hour."
          runbook: docs/monitoring.md#attunepacsbacklog

      # Attune renews a certificate that it issued 30 days before it expires.
      - alert: AttuneCertificateExpiring
        expr: attune_coordinator_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: { severity: warning }
        annotations:
          summary: The gateway's certificate has less than 21 days left.
          runbook: docs/monitoring.md#attunecertificateexpiring

      - alert: AttuneDiskLow
        expr: attune_disk_free_bytes < 2 * 1024 ^ 3
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} has less than 2 GiB of disk left."
          runbook: docs/monitoring.md#attunedisklow
