{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labelsWith" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardgate.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: https-admin
      scheme: https
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      tlsConfig:
        {{- with .Values.serviceMonitor.tlsConfig }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- $store := .Values.state.kubernetes }}
        {{- $ca := $store.peerCA | default (dict "secret" (include "shardgate.adminTLSSecret" .) "key" "tls.crt") }}
        serverName: {{ $store.peerServerName | default (include "shardgate.adminHost" .) | quote }}
        ca:
          {{ if $ca.configMap }}configMap{{ else }}secret{{ end }}:
            name: {{ $ca.configMap | default $ca.secret | quote }}
            key: {{ $ca.key | default "ca.crt" | quote }}
        {{- end }}
{{- end }}
