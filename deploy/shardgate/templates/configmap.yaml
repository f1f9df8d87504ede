apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "shardgate.config" . | nindent 4 }}
