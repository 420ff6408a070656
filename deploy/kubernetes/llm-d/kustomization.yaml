# The sidecars behind llm-d's picker. It needs a Gateway that supports the Gateway API's inference extension.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../sidecar, pool.yaml, picker.yaml, network-policy.yaml]
configMapGenerator:
  - name: pdserve-picker
    files: [picker-config.yaml]
patches:
  # The picker scrapes every pod of the pool on the pool's one target port.
  - target: {kind: Deployment, name: pdserve-prefill}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/6, value: --metrics-port=9090}
      - {op: replace, path: /spec/template/spec/containers/0/args/6, value: --metrics-port=8000}
      - {op: test, path: /spec/template/spec/containers/0/ports/2/name, value: metrics}
      - {op: replace, path: /spec/template/spec/containers/0/ports/2/containerPort, value: 8000}
      - {op: replace, path: /spec/template/metadata/annotations/prometheus.io~1port, value: "8000"}
      - {op: add, path: /spec/template/metadata/labels/llm-d.ai~1engine-type, value: pdserve-prefill}
      - {op: add, path: /spec/template/metadata/labels/pdserve~1pool, value: pdserve}
  - target: {kind: Deployment, name: pdserve-decode}
    patch: |
      - {op: add, path: /spec/template/metadata/labels/pdserve~1pool, value: pdserve}
