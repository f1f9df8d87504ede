apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: widgets.shardgate.test
  annotations: {cert-manager.io/inject-ca-from: widgets-system/serving-cert}
spec:
  group: shardgate.test
  names: {kind: Widget, plural: widgets}
  scope: Namespaced
  conversion:
    strategy: Webhook
    webhook:
      clientConfig: {service: {namespace: widgets-system, name: webhook-service, path: /convert}}
      conversionReviewVersions: [v1]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties: {size: {type: integer}, colour: {type: string}, spare: {type: boolean}, loud: {type: boolean}}
    - name: v2
      served: true
      storage: false
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [replicas]
              properties: {replicas: {type: integer}, colour: {type: string}, spare: {type: boolean}, loud: {type: boolean}}
