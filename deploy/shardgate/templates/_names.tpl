{{/* Short enough to take "-admin". */}}
{{- define "shardgate.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-shardgate" .Release.Name) (contains "shardgate" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "shardgate.adminService" -}}
{{- include "shardgate.fullname" . }}-admin
{{- end -}}

{{- define "shardgate.adminHost" -}}
{{- include "shardgate.adminService" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "shardgate.adminTLSSecret" -}}
{{- .Values.admin.tlsSecret | default .Values.listen.tlsSecret -}}
{{- end -}}

{{- define "shardgate.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "shardgate.fullname" .) -}}
{{- end -}}

{{- define "shardgate.image" -}}
{{- with .Values.image -}}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end -}}

{{- define "shardgate.configFile" -}}
/etc/shardgate/config/config.yaml
{{- end -}}

{{/* The store's namespace, if the store is the Pods' own cluster. Otherwise empty. */}}
{{- define "shardgate.localStoreNamespace" -}}
{{- if not .Values.state.kubernetes.kubeconfig -}}
{{- .Values.state.kubernetes.namespace | default .Release.Namespace -}}
{{- end -}}
{{- end -}}

{{- define "shardgate.selectorLabels" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "shardgate.labels" -}}
{{ include "shardgate.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes (list $ EXTRA). The chart's own labels win, since selectors rely on them. */}}
{{- define "shardgate.labelsWith" -}}
{{- merge (include "shardgate.labels" (first .) | fromYaml) (last . | default dict) | toYaml -}}
{{- end -}}
