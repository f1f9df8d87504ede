{{- $namespace := include "shardgate.localStoreNamespace" . }}
{{- if and .Values.rbac.create $namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [shardgate.io]
    resources: [gatestates, gatereplicas]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "shardgate.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "shardgate.serviceAccount" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
