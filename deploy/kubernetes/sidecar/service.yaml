# The sidecars, for requests that need no scheduler.
apiVersion: v1
kind: Service
metadata:
  name: pdserve-sidecar
  # A pod's annotation has room for one port, and that is the worker's.
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9091"}
spec:
  selector: {app: pdserve, role: decode}
  ports:
    - {name: http, port: 8000}
    - {name: router-metrics, port: 9091}
