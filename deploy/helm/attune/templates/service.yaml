{{- if eq .Values.role "coordinator" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector:
    app.kubernetes.io/name: attune-coordinator
    app.kubernetes.io/instance: {{ .Release.Name }}
  ports:
    - { name: gateway, port: {{ .Values.coordinator.address | splitList ":" | last }}, targetPort: 8443 }
{{- else if .Values.config.pacs }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: {{ .Values.site.pacsServiceType }}
  {{- if ne .Values.site.pacsServiceType "ClusterIP" }}
  # The receiver checks each caller's address, which the default policy would replace.
  externalTrafficPolicy: Local
  {{- end }}
  # A site is not ready while the coordinator is unreachable, but it still receives studies.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: attune-site
    app.kubernetes.io/instance: {{ .Release.Name }}
  ports:
    - { name: dicom, port: 11112 }
{{- end }}
