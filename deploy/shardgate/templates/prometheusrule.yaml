{{- if .Values.prometheusRule.enabled }}
{{- $selector := .Values.prometheusRule.selector | default (printf "namespace=%q, job=%q" .Release.Namespace (include "shardgate.adminService" .)) }}
{{- $rules := list }}
{{- range .Files.Get "alerts.yaml" | fromYamlArray }}
  {{- if not (has .alert $.Values.prometheusRule.without) }}
    {{- $_ := set . "expr" (replace "SELECTOR" $selector .expr) }}
    {{- /* Aggregation drops the labels that would tell two releases' alerts apart. */}}
    {{- $_ = merge .labels (dict "namespace" $.Release.Namespace "gate" (include "shardgate.fullname" $)) }}
    {{- $rules = append $rules . }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec:
  groups:
    - name: shardgate
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
