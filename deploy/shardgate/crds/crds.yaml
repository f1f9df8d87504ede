# The replicas check the content themselves, by the `format` in each spec, so that an upgrade never has to
# change these definitions.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gatestates.shardgate.io
spec:
  group: shardgate.io
  scope: Namespaced
  names: {kind: GateState, listKind: GateStateList, plural: gatestates, singular: gatestate}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The migrations and routes that shardgate's replicas share. Change them only through the admin API.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Revision, type: integer, jsonPath: .spec.revision}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gatereplicas.shardgate.io
spec:
  group: shardgate.io
  scope: Namespaced
  names: {kind: GateReplica, listKind: GateReplicaList, plural: gatereplicas, singular: gatereplica}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: A shardgate replica that may be forwarding. Every migration waits for it.
          type: object
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Advertise, type: string, jsonPath: .spec.advertise}
        - {name: Acknowledged, type: integer, jsonPath: .spec.acknowledged}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
