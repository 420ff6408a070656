# Prefill is short of compute when prompts queue. Most of them wait in the routers.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pdserve-prefill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pdserve-prefill}
  minReplicas: 2
  maxReplicas: 8
  behavior:
    # A worker takes minutes to come back.
    scaleDown: {stabilizationWindowSeconds: 600}
  metrics:
    - type: Pods
      pods:
        metric: {name: pdserve_worker_requests}
        target: {type: AverageValue, averageValue: "4"}
    - type: External
      external:
        # The sum over all routers, for each prefill worker.
        metric: {name: pdserve_queued_for_role, selector: {matchLabels: {role: prefill}}}
        target: {type: AverageValue, averageValue: "2"}
---
# Decode is short of memory well before it starts to preempt. When it is short of sequences instead, its own metrics
# look calm, because the routers hold the requests back.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pdserve-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pdserve-decode}
  minReplicas: 2
  maxReplicas: 8
  behavior:
    # A worker takes minutes to come back.
    scaleDown: {stabilizationWindowSeconds: 600}
  metrics:
    - type: Pods
      pods:
        metric: {name: pdserve_worker_kv_usage_ratio}
        target: {type: AverageValue, averageValue: "700m"}
    - type: External
      external:
        # The sum over all routers, for each decode worker.
        metric: {name: pdserve_queued_for_role, selector: {matchLabels: {role: decode}}}
        target: {type: AverageValue, averageValue: "4"}
