apiVersion: v1
kind: Namespace
metadata: {name: system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {colour: green, greeting: hello}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {PASSWORD: "not-for-reports\nnor-its-second-line"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controller-manager}
spec:
  selector: {matchLabels: {control-plane: controller-manager}}
  template:
    metadata: {labels: {control-plane: controller-manager}}
    spec:
      serviceAccountName: controller-manager
      containers:
        - {name: sidecar, image: proxy, args: [--not-for-the-manager]}
        - name: manager
          image: controller
          command: [/manager]
          args: [--leader-elect, "--metrics-bind-address=:8080", --greeting-file=$(GREETING_FILE)]
          env:
            - {name: GREETING_FILE, value: /widgets-greeting.txt}
            - {name: COLOUR, valueFrom: {configMapKeyRef: {name: settings, key: colour}}}
          envFrom: [secretRef: {name: login}]
          ports: [{name: webhook-server, containerPort: 9443}]
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: certs, mountPath: /tmp/k8s-webhook-server/serving-certs, readOnly: true}
            - {name: settings, mountPath: /widgets-greeting.txt, subPath: greeting}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: certs, secret: {secretName: webhook-server-cert, defaultMode: 0400}}
        - {name: settings, configMap: {name: settings}}
