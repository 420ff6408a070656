# Adds encoders to the fleet or the multi-host shape, with `components: [../encoders]`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [encode.yaml]
patches:
  - target: {kind: Deployment, name: pdserve-router}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--encode=pdserve-encode:9000"}
  - target: {kind: Deployment, name: pdserve-prefill}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --encoder-tls-ca=/tls/ca.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --encoder-tls-cert=/tls/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --encoder-tls-key=/tls/tls.key}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --encoder-tls-server-name=pdserve}
