# A router beside each decode worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workers, service.yaml]
patches:
  - path: router-patch.yaml
