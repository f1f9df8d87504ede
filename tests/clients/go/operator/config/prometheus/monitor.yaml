apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: metrics-monitor}
spec: {selector: {}, endpoints: [port: metrics]}
