# Prefill is short of compute when prompts queue.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pdserve-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pdserve-prefill}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: pdserve_worker_requests}
        target: {type: AverageValue, averageValue: "4"}
---
# Decode is short of memory well before it starts to preempt.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pdserve-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pdserve-decode}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: pdserve_worker_kv_usage_ratio}
        target: {type: AverageValue, averageValue: "700m"}
