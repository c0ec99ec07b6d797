# A coordinator with Prometheus and Grafana. See docs/deployment.md.
name: attune-coordinator

services:
  coordinator:
    image: attune:cpu
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    restart: unless-stopped
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      ATTUNE_LISTEN: 0.0.0.0:8443
      ATTUNE_METRICS: 0.0.0.0:9470 # not published: only Prometheus reaches it
      ATTUNE_LOG_FORMAT: json
    ports: ["${PORT:-8443}:8443"]
    volumes:
      - state:/var/lib/attune
      - tmp:/tmp # on disk, not tmpfs: temporary files can take 27 MB for each scan
      - ${STUDY:?the directory with the source cohort and the model}:/study:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    configs: [{ source: scrape, target: /etc/prometheus/prometheus.yml }]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?a password for the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    configs:
      - { source: datasource, target: /etc/grafana/provisioning/datasources/attune.yml }
      - { source: dashboards, target: /etc/grafana/provisioning/dashboards/attune.yml }
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/coordinator.json:/etc/grafana/attune/coordinator.json:ro
      - grafana:/var/lib/grafana

configs:
  scrape:
    content: |
      global: { scrape_interval: 15s, evaluation_interval: 15s }
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: attune-coordinator
          static_configs: [{ targets: ["coordinator:9470"] }]
  datasource:
    content: |
      apiVersion: 1
      datasources: [{ name: Prometheus, type: prometheus, url: "http://prometheus:9090", isDefault: true }]
  dashboards:
    content: |
      apiVersion: 1
      providers: [{ name: attune, type: file, options: { path: /etc/grafana/attune } }]

volumes:
  state:
  tmp:
  prometheus:
  grafana:
