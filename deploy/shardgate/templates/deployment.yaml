{{- $volumes := (include "shardgate.layout" . | fromJson).volumes }}
{{- $storeNamespace := include "shardgate.localStoreNamespace" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shardgate.fullname" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "shardgate.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardgate.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/config" (include "shardgate.config" . | sha256sum) }}
        {{- merge $checksum (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "shardgate.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ not (empty $storeNamespace) }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds | int }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "shardgate.selectorLabels" . | nindent 14 }}
          matchLabelKeys: [pod-template-hash] # Pods that a rollout is about to end do not count
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: shardgate
          image: {{ include "shardgate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, {{ include "shardgate.configFile" . }}]
          env:
            - name: SHARDGATE_LOG_FORMAT
              value: {{ .Values.log.format }}
            - name: SHARDGATE_LOG_LEVEL
              value: {{ .Values.log.level }}
            - name: SHARDGATE_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: SHARDGATE_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- /* Makes the Pod own its GateReplica. Anywhere else, the garbage collector would delete that at once. */}}
            {{- if eq $storeNamespace .Release.Namespace }}
            - name: SHARDGATE_POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            {{- end }}
          ports:
            - name: https
              containerPort: {{ .Values.listen.port }}
            - name: admin
              containerPort: {{ .Values.admin.port }}
            {{- range .Values.clusters }}
            {{- with .listen }}
            - name: cluster-{{ .port | int }}
              containerPort: {{ .port | int }}
            {{- end }}
            {{- end }}
          startupProbe: # 60 s, for a start-up that may take 30
            httpGet: {path: /livez, port: admin, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: admin, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop: # keeps accepting until the Services have dropped this Pod
              sleep: {seconds: 5}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            {{- range $name, $_ := $volumes }}
            - name: {{ $name }}
              mountPath: /etc/shardgate/{{ $name }}
              readOnly: true
            {{- end }}
      volumes:
        {{- range $name, $source := $volumes }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
