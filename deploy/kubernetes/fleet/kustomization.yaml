# Routers of their own, in front of both pools.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../workers, router.yaml]
