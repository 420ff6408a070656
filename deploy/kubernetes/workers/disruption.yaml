# Draining nodes takes one pod of a role at a time. A pod that is not serving never holds a drain up.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdserve-prefill
spec:
  selector:
    matchLabels: {app: pdserve, role: prefill}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdserve-decode
spec:
  selector:
    matchLabels: {app: pdserve, role: decode}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
