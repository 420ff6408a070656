apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdserve-pool
spec:
  podSelector:
    matchLabels: {pdserve/pool: pdserve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pdserve-picker}
      ports:
        - {port: 8000}
    # By name, so that this opens prefill's port 8000 and not the sidecar's.
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/monitoring: "true"}
      ports:
        - {port: metrics}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdserve-picker
spec:
  podSelector:
    matchLabels: {app: pdserve-picker}
  policyTypes: [Ingress]
  ingress:
    # The gateway is the caller here.
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/caller: "true"}
      ports:
        - {port: 9002}
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/monitoring: "true"}
      ports:
        - {port: 9090}
