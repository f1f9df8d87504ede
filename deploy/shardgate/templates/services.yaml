apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: gate
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "shardgate.selectorLabels" . | nindent 4 }}
  ports:
    - name: https
      port: {{ .Values.service.port }}
      targetPort: https
    {{- range .Values.clusters }}
    {{- with .listen }}
    - name: cluster-{{ .port | int }}
      port: {{ .port | int }}
    {{- end }}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardgate.adminService" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  type: ClusterIP
  selector:
    {{- include "shardgate.selectorLabels" . | nindent 4 }}
  ports:
    - name: https-admin
      port: {{ .Values.admin.port }}
      targetPort: admin
