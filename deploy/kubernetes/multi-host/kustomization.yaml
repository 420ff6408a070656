# The fleet, with each decode worker on two hosts. It needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../fleet, decode.yaml]
configurations: [references.yaml]
patches:
  - patch: |
      {$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: pdserve-decode}}
  # Routers must find the leaders alone.
  - target: {kind: Service, name: pdserve-decode}
    patch: |
      - {op: add, path: /spec/selector/leaderworkerset.sigs.k8s.io~1worker-index, value: "0"}
  - target: {kind: HorizontalPodAutoscaler, name: pdserve-decode}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: pdserve-decode-hosts}
