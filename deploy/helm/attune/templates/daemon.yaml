{{- $site := eq .Values.role "site" }}
{{- $program := ternary "attune-site" "attune" $site }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
spec:
  serviceName: {{ .Release.Name }}
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: attune-{{ .Values.role }}
      app.kubernetes.io/instance: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: attune-{{ .Values.role }}
        app.kubernetes.io/instance: {{ .Release.Name }}
        # Prometheus's kubernetes-pods job copies pod labels to the target, so this replaces its job name
        # with the one that the alerts and dashboards select.
        job: attune-{{ .Values.role }}
      {{- if .Values.metrics }}
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9470" }
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set ATTUNE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # keys stay 0600
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: set-up
          {{- if $site }}
          command: [sh, -c, "test -e ~/.attune-site/membership.json || attune-site join /invite/invite --data /data"]
          {{- else }}
          command: [sh, -c, "test -e ~/.attune/config.toml || attune init --address {{ .Values.coordinator.address }}"]
          {{- end }}
          {{- include "attune.container" . | nindent 10 }}
      containers:
        - name: {{ .Values.role }}
          command: [{{ $program }}, {{ ternary "run" "serve" $site }}]
          readinessProbe:
            exec: { command: [{{ $program }}, status] }
            periodSeconds: 15
            timeoutSeconds: 10
          {{- include "attune.container" . | nindent 10 }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- if or $site .Values.dataClaim }}
        - name: data
          persistentVolumeClaim:
            claimName: {{ required "A site needs dataClaim, the claim that holds its scans." .Values.dataClaim }}
            readOnly: true
        {{- end }}
        {{- if $site }}
        - name: invite
          secret: { secretName: {{ .Values.site.inviteSecret }}, optional: true }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources: { requests: { storage: {{ .Values.storage.size }} } }
