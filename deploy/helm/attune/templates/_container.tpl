{{/* Settings shared by the daemon container and the init container. */}}
{{- define "attune.container" -}}
{{- $site := eq .Values.role "site" -}}
{{- $config := merge (dict) .Values.config (dict "log_format" "json") -}}
{{- if not $site }}{{ $_ := set $config "listen" "0.0.0.0:8443" }}{{ end -}}
{{- if and $site .Values.config.pacs }}{{ $_ := set $config "pacs_listen" "0.0.0.0:11112" }}{{ end -}}
{{- if .Values.metrics }}{{ $_ := set $config "metrics" "0.0.0.0:9470" }}{{ end -}}
image: {{ .Values.image | quote }}
env:
  {{- range $key, $value := $config }}
  - name: {{ ternary "ATTUNE_SITE_" "ATTUNE_" $site }}{{ upper $key }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
resources: {{ toJson .Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
volumeMounts:
  - { name: state, mountPath: /var/lib/attune }
  - { name: tmp, mountPath: /tmp }
  {{- if or $site .Values.dataClaim }}
  - { name: data, mountPath: /data, readOnly: true }
  {{- end }}
  {{- if $site }}
  - { name: invite, mountPath: /invite, readOnly: true }
  {{- end }}
{{- end }}
