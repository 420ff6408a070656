apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdserve
spec:
  podSelector:
    matchLabels: {app: pdserve}
  policyTypes: [Ingress]
  ingress:
    # NIXL has no encryption or authentication, and UCX picks its own ports: only workers may reach them.
    - from:
        - podSelector:
            matchLabels: {app: pdserve}
            matchExpressions:
              - {key: role, operator: In, values: [prefill, decode]}
    - from:
        - podSelector:
            matchLabels: {app: pdserve, role: router}
      ports:
        - {port: 9000}
    # Label the namespaces of your callers, and of Prometheus.
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/caller: "true"}
      ports:
        - {port: 8000}
        - {port: 50051}
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/monitoring: "true"}
      ports:
        - {port: 9090}
        - {port: 9091}
