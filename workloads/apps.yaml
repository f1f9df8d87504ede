# For the Deployment, ReplicaSet, StatefulSet and Job controllers of kube-controller-manager, in a sandbox.
version: 1
steps:
  - apply:
      - apiVersion: apps/v1
        kind: Deployment
        metadata: {name: web}
        spec:
          replicas: 2
          selector: {matchLabels: {app: web}}
          template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: "web:1"}]}}
      - apiVersion: apps/v1
        kind: ReplicaSet
        metadata: {name: cache}
        spec:
          replicas: 3
          selector: {matchLabels: {app: cache}}
          template: {metadata: {labels: {app: cache}}, spec: {containers: [{name: main, image: "cache:1"}]}}
      - apiVersion: apps/v1
        kind: StatefulSet
        metadata: {name: db}
        spec:
          replicas: 2
          serviceName: db
          selector: {matchLabels: {app: db}}
          template: {metadata: {labels: {app: db}}, spec: {containers: [{name: main, image: "db:1"}]}}
          volumeClaimTemplates:
            - metadata: {name: data}
              spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
      - apiVersion: batch/v1
        kind: Job
        metadata: {name: import}
        spec:
          completions: 4
          parallelism: 2
          template: {spec: {restartPolicy: Never, containers: [{name: main, image: "import:1"}]}}
  - patch: {object: deployments/web, merge: {spec: {template: {spec: {containers: [{name: main, image: "web:2"}]}}}}}
  - patch: {object: statefulsets/db, merge: {spec: {template: {spec: {containers: [{name: main, image: "db:2"}]}}}}}
  - patch: {object: replicasets/cache, merge: {spec: {replicas: 1}}}
  - patch: {object: deployments/web, merge: {spec: {replicas: 3}}}
