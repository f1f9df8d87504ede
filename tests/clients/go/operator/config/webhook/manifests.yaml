apiVersion: v1
kind: Service
metadata: {name: webhook-service}
spec:
  selector: {control-plane: controller-manager}
  ports: [{port: 443, targetPort: webhook-server}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: widgets
  annotations: {cert-manager.io/inject-ca-from: widgets-system/serving-cert}
webhooks:
  - name: mutate.widgets.shardgate.test
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {namespace: widgets-system, name: webhook-service, path: /mutate}}
    rules: [{apiGroups: [shardgate.test], apiVersions: [v1], resources: [widgets], operations: [CREATE, UPDATE]}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: widgets
  annotations: {cert-manager.io/inject-ca-from: widgets-system/serving-cert}
webhooks:
  - name: validate.widgets.shardgate.test
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {namespace: widgets-system, name: webhook-service, path: /validate}}
    rules: [{apiGroups: [shardgate.test], apiVersions: [v1], resources: [widgets], operations: [CREATE, UPDATE]}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.stats.shardgate.test
  annotations: {cert-manager.io/inject-ca-from: widgets-system/serving-cert}
spec:
  group: stats.shardgate.test
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: widgets-system, name: webhook-service}
