{{- if (.Values.grafanaDashboard).enabled }}
{{- $dashboard := .Files.Get "dashboard.json" }}
{{- /* Grafana would only log that it is not JSON. */}}
{{- $_ := mustFromJson $dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shardgate.fullname" . }}-dashboard
  namespace: {{ .Values.grafanaDashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labelsWith" (list . .Values.grafanaDashboard.labels) | nindent 4 }}
  {{- with .Values.grafanaDashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  shardgate.json: |
    {{- trim $dashboard | nindent 4 }}
{{- end }}
