apiVersion: shardgate.test/v2
kind: Widget
metadata: {name: w}
# The webhook allows no more than this.
spec: {replicas: 10}
