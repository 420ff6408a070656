# Keeps downloaded models on one volume for all workers, so that a new pod downloads nothing. Add it to a shape with
# `components: [../shared-models]`. It needs a storage class that has ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment, name: pdserve-(prefill|decode|encode)}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes:
              - {name: models, emptyDir: null, persistentVolumeClaim: {claimName: pdserve-models}}
  # Kustomize cannot merge a custom resource's lists by name.
  - target: {kind: LeaderWorkerSet}
    patch: |
      - {op: test, path: /spec/leaderWorkerTemplate/leaderTemplate/spec/volumes/0/name, value: models}
      - op: replace
        path: /spec/leaderWorkerTemplate/leaderTemplate/spec/volumes/0
        value: {name: models, persistentVolumeClaim: {claimName: pdserve-models}}
      - {op: test, path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/0/name, value: models}
      - op: replace
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/0
        value: {name: models, persistentVolumeClaim: {claimName: pdserve-models}}
