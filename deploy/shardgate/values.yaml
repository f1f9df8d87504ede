# docs/reference/helm.md is the manual, and ci/ has examples. The chart generates no keys or tokens; it mounts yours.
#
#   tlsSecret            names a Secret with tls.crt and tls.key
#   a CA                 is {secret: NAME} or {configMap: NAME}, with an optional key (default: ca.crt)
#   a kubeconfig         is {secret: NAME}, with an optional key (default: kubeconfig)

image:
  repository: "" # required: build the Dockerfile, and push it
  tag: "" # default: the chart's appVersion
  digest: "" # sha256:..., in place of the tag
  pullPolicy: IfNotPresent
imagePullSecrets: [] # [{name: registry}]

replicas: 3
fullnameOverride: "" # default: RELEASE-shardgate, or RELEASE if that contains "shardgate"

# The gate's config. Keys that do not refer to a file are the same as in docs/reference/configuration.md.

bindAddress: 0.0.0.0 # "::" where Pods have IPv6 addresses

listen:
  port: 8443
  tlsSecret: "" # required

admin:
  port: 9443
  tlsSecret: "" # default: listen.tlsSecret
  token:
    secret: "" # required
    key: token
  # Who else may use the admin API and its page, /ui. See docs/reference/security.md#operators-and-viewers.
  readToken: # can only read, and must differ from the admin token
    secret: ""
    key: token
  # clientCA: {configMap: staff-ca} # signs the client certificates of operators and viewers
  # A name matches a certificate's user (CN) or one of its groups (O); user:NAME or group:NAME matches only that.
  operators: [] # can do everything
  viewers: [] # can only read

authentication: {}
#  clientCA: {configMap: client-ca}
#  requestHeader:
#    clientCA: {configMap: front-proxy-ca}
#    allowedNames: [kcp-front-proxy]

shards: [] # required
#  - name: alpha
#    kind: kcp # or kubernetes
#    url: https://alpha.kcp.svc:6443 # or `urls`, a list of up to 16 API servers of this shard
#    serverName: alpha.example.com
#    ca: {configMap: alpha-ca} # default: the image's CAs
#    proxyClient: {tlsSecret: proxy-client} # required with authentication
#    lookupKubeconfig: {secret: alpha-lookup}

clusters: [] # [{name: 2xj8f9k3, shard: alpha, paths: ["root:org:team"]}]
#  - name: one # a tenant, on a plain API server
#    shard: a
#    hosts: [one.example.com]
#    listen: {port: 6443} # also a port of the Service, for clients that send no host name of the tenant
#    tlsSecret: one-tls
#    clientCA: {secret: one-ca} # and `requestHeader`, as under `authentication`
defaultCluster: ""

migration: {} # bypassGroups, retryAfter, watchExpiry, drainTimeout, hold, maxHeld, releaseConcurrency, fence, fenceMemoryMiB

# connections, headerMemoryMiB, bufferMemoryMiB, pendingPerShard, handshakeTimeout, headerTimeout, idleTimeout,
# answerTimeout, pingInterval
limits: {}

shutdown: {} # delay, timeout
# Keep this at least 5 s above shutdown.timeout, because a Pod waits that long before it stops the gate.
terminationGracePeriodSeconds: 30

faults:
  enabled: false # a fault acts only in the replica that it was added to

kcp: {}
#  kubeconfig: {secret: cache-server}
#  identityHash: 5fdf7c7a...
#  shard: alpha # kcp's name for the shard; default: its name under `shards`
#  hold: 20s
#  wildcards: relist
#  shardsWithoutGate: [] # kcp's copy waits for the gate of every other destination
#  gates:
#    - shard: beta
#      url: https://beta-shardgate.kcp.svc
#      ca: {secret: gates-ca}
#      admin: {url: "https://beta-shardgate-admin.kcp.svc:9443", token: {secret: beta-read-token}} # for reports to say who is back

# workers: 4 # default: every CPU that the container may use

state:
  kubernetes: {}
  #  name: alpha # the name shared by this set of replicas; default: the release's full name
  #  kubeconfig: {secret: store} # default: the Pod's service account
  #  namespace: gates # default: the kubeconfig's, or the release's
  #  peerCA: {configMap: admin-ca} # default: trust exactly the admin certificate
  #  peerServerName: admin.example.com # default with peerCA: FULLNAME-admin.NAMESPACE.svc
  #  keepEnded: 1m
  #  outOfTouchTimeout: 15s # a replica stops serving after this long without the store; at least 1s, or off

log:
  format: json # or text
  level: info

# Kubernetes objects.

service: # for clients; the admin Service is always a ClusterIP, on admin.port
  type: ClusterIP
  port: 443
  annotations: {}

serviceAccount:
  create: true
  name: "" # default: the full name
  annotations: {}

rbac:
  create: true # nothing is created with state.kubernetes.kubeconfig

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi # leaves room for the default maxHeld, bufferMemoryMiB and fenceMemoryMiB

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532 # lets the gate read its Secrets
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: [] # default: spread the Pods over nodes, where possible

# serviceMonitor and prometheusRule need the Prometheus Operator's CRDs.

serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  tlsConfig: {} # default: verify the admin certificate against peerCA, or without peerCA trust exactly that certificate

prometheusRule:
  enabled: false
  labels: {}
  selector: "" # label matchers for this release's series; default: the labels that the ServiceMonitor gives them
  without: [] # names of alerts to leave out

grafanaDashboard: # dashboard.json in a ConfigMap, for Grafana's sidecar; one release's serves all gates
  enabled: false
  namespace: "" # default: the release's
  labels: {grafana_dashboard: "1"} # yours are added; set this one to null to drop it
  annotations: {}
