# KV events carry prompts' tokens, with no encryption or authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdserve-kv-events
spec:
  podSelector:
    matchLabels: {pdserve/pool: pdserve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pdserve-picker}
      ports:
        - {port: 5557}
