# For `promtool test rules`. Each alert fires at its threshold, and neither earlier nor for a similar series.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="attune-site",instance="a"}', values: "1 0x10" }
      - { series: 'up{job="other",instance="a"}', values: "0x11" }
      - { series: 'attune_coordinator_site_online{site="north"}', values: "1 0x10" }
      - { series: 'attune_coordinator_site_online{site="south"}', values: "1 0 0 0 1x7" }
      - { series: attune_site_connected, values: "1 0x10" }
      - { series: 'attune_disk_free_bytes{job="attune-site",instance="a"}', values: "3e9 2e9x10" }
      - { series: 'attune_coordinator_parts_ended_total{state="failed"}', values: "0x5 1x5" }
      - { series: 'attune_coordinator_parts_ended_total{state="delivered"}', values: "0+1x11" }
      - { series: 'attune_coordinator_site_accepted{site="north"}', values: "1x5 0x5" }
      - { series: attune_site_accepted, values: "1x5 0x5" }
      - { series: attune_site_drift_detected, values: "0x5 1x5" }
      - { series: 'attune_coordinator_site_protocol_mismatch{site="north"}', values: "0x5 1x5" }
      - { series: 'attune_site_failures_total{code="out_of_memory"}', values: "0x5 1x5" }
      - { series: 'attune_site_failures_total{code="declined"}', values: "0+1x11" }
      - { series: 'attune_coordinator_site_drift_detected{site="north",name="age"}', values: "0x5 1x5" }
      - { series: 'attune_coordinator_site_last_rollback_timestamp_seconds{site="north",name="age"}', values: "-90000x5 360x5" }
      - { series: 'attune_coordinator_site_round_requested{site="north"}', values: "0x5 1x5" }
      - { series: 'attune_coordinator_site_epsilon_spent{site="north"}', values: "6.7x5 6.9x5" }
      - { series: 'attune_coordinator_site_epsilon_budget{site="north"}', values: "8x11" }
      - { series: 'attune_coordinator_site_epsilon_spent{site="south"}', values: "7x11" }
      - { series: 'attune_coordinator_site_epsilon_budget{site="south"}', values: "16x11" }
      - { series: attune_site_epsilon_spent, values: "6.7x5 6.9x5" }
      - { series: attune_site_epsilon_budget, values: "8x11" }
      - { series: attune_site_pacs_listening, values: "1 0x10" }
      - { series: 'attune_site_pacs_oldest_queued_seconds{queue="delivery"}', values: "3300+60x11" }
      - { series: 'attune_site_pacs_oldest_queued_seconds{queue="scoring"}', values: "60x11" }
      # 21 days and five and a half minutes.
      - { series: attune_coordinator_certificate_expiry_timestamp_seconds, values: "1814730x11" }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 5m, exp_samples: [] }
      - expr: count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { value: 1, labels: '{alertname="AttuneDaemonDown",job="attune-site",instance="a"}' }
          - { value: 1, labels: '{alertname="AttuneSiteSilent",site="north"}' }
          - { value: 1, labels: '{alertname="AttuneCoordinatorUnreachable"}' }
          - { value: 1, labels: '{alertname="AttuneDiskLow",job="attune-site",instance="a"}' }
          - { value: 1, labels: '{alertname="AttuneRoundFailed",state="failed"}' }
          - { value: 1, labels: '{alertname="AttuneAdaptationRejected",site="north"}' }
          - { value: 1, labels: '{alertname="AttuneAdaptationRejected"}' }
          - { value: 1, labels: '{alertname="AttuneDrift"}' }
          - { value: 1, labels: '{alertname="AttuneDrift",site="north",name="age"}' }
          - { value: 1, labels: '{alertname="AttuneModelRolledBack",site="north",name="age"}' }
          - { value: 1, labels: '{alertname="AttuneRoundRequested",site="north"}' }
          - { value: 1, labels: '{alertname="AttunePrivacyBudgetLow",site="north"}' }
          - { value: 1, labels: '{alertname="AttunePrivacyBudgetLow"}' }
          - { value: 1, labels: '{alertname="AttunePacsNotListening"}' }
          - { value: 1, labels: '{alertname="AttunePacsBacklog",queue="delivery"}' }
          - { value: 1, labels: '{alertname="AttuneProtocolMismatch",site="north"}' }
          - { value: 1, labels: '{alertname="AttuneSiteJobFault",code="out_of_memory"}' }
          - { value: 1, labels: '{alertname="AttuneCertificateExpiring"}' }

  - interval: 1m
    input_series:
      - { series: 'attune_coordinator_part_since_timestamp_seconds{site="stuck",state="adapting"}', values: "0x90" }
      - { series: 'attune_coordinator_part_progress_ratio{site="stuck"}', values: "0.5x90" }
      - { series: 'attune_coordinator_site_online{site="stuck"}', values: "1x90" }
      - { series: 'attune_coordinator_part_since_timestamp_seconds{site="slow",state="adapting"}', values: "0x90" }
      - { series: 'attune_coordinator_part_progress_ratio{site="slow"}', values: "0+0.01x90" }
      - { series: 'attune_coordinator_site_online{site="slow"}', values: "1x90" }
      - { series: 'attune_coordinator_part_since_timestamp_seconds{site="awaiting",state="job_approval"}', values: "0x1500" }
      - { series: 'attune_coordinator_part_progress_ratio{site="awaiting"}', values: "0x1500" }
      - { series: 'attune_coordinator_site_online{site="awaiting"}', values: "1x1500" }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 59m, exp_samples: [] }
      - expr: count by (alertname, site) (ALERTS)
        eval_time: 70m
        exp_samples: [{ value: 1, labels: '{alertname="AttuneRoundStuck",site="stuck"}' }]
      - expr: count by (alertname, site) (ALERTS)
        eval_time: 1450m
        exp_samples: [{ value: 1, labels: '{alertname="AttuneRoundStuck",site="awaiting"}' }]

  - interval: 1m
    input_series:
      - { series: 'attune_site_model_awaiting_approval{name="age"}', values: "1x1500" }
      - { series: 'attune_site_model_awaiting_approval{name="ad-cn"}', values: "1x1000 0x500" }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 1430m, exp_samples: [] }
      - expr: count by (alertname, name) (ALERTS{alertstate="firing"})
        eval_time: 1450m
        exp_samples: [{ value: 1, labels: '{alertname="AttuneModelAwaitsApproval",name="age"}' }]
