# In front of one kcp shard, behind kcp's front-proxy, with everything on. Install one release for each shard.
image:
  repository: registry.example.com/shardgate
  tag: 0.1.0
imagePullSecrets:
  - name: registry

listen:
  tlsSecret: alpha-gate-tls

admin:
  tlsSecret: alpha-gate-admin-tls
  token: {secret: alpha-gate-admin-token}
  readToken: {secret: alpha-gate-read-token}
  clientCA: {configMap: staff-ca}
  operators: ["group:platform", "user:ann"]
  viewers: [support]

authentication:
  clientCA: {configMap: kcp-client-ca}
  requestHeader:
    clientCA: {configMap: kcp-front-proxy-ca}
    allowedNames: [kcp-front-proxy]

shards:
  - name: alpha
    kind: kcp
    url: https://alpha.kcp.svc:6443
    serverName: alpha.kcp.svc
    ca: {secret: kcp-ca, key: tls.crt} # only this key is mounted
    proxyClient: {tlsSecret: alpha-gate-proxy-client}
    lookupKubeconfig: {secret: alpha-lookup}

clusters:
  - name: 2xj8f9k3
    paths: ["root:org:team"]

migration:
  bypassGroups: ["system:kcp:external-logical-cluster-admin"]
  retryAfter: 1s
  watchExpiry: event
  drainTimeout: 30s
  hold: 8s
  maxHeld: 5000
  fence: 1h
  fenceMemoryMiB: 128

faults:
  enabled: true # for rehearsals; leave it off in production

kcp:
  kubeconfig: {secret: kcp-cache-server}
  hold: 20s
  gates:
    - shard: beta
      url: https://beta-shardgate.kcp.svc
      ca: {secret: alpha-gate-admin-tls}
      admin:
        url: https://beta-shardgate-admin.kcp.svc:9443
        token: {secret: beta-gate-read-token}
        ca: {configMap: beta-admin-ca}

workers: 4

state:
  kubernetes:
    peerCA: {secret: alpha-gate-admin-tls}
    keepEnded: 1m

priorityClassName: system-cluster-critical

serviceMonitor:
  enabled: true
  labels: {release: prometheus}

prometheusRule:
  enabled: true
  labels: {release: prometheus}

grafanaDashboard:
  enabled: true # in one of the releases
  annotations: {grafana_folder: kcp}

limits: {connections: 10000, answerTimeout: 5m}
shutdown: {timeout: 40s}
terminationGracePeriodSeconds: 50
