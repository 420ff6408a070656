# llm-d, with a picker that learns what each pod has cached from vLLM's KV events, and does not have to guess.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../llm-d, network-policy.yaml]
configMapGenerator:
  - name: pdserve-picker
    behavior: replace
    files: [picker-config.yaml]
patches:
  - path: tokenizer-patch.yaml
  # The picker takes the model's name from the topic.
  - target: {kind: Deployment, name: pdserve-(prefill|decode)}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", "topic": "kv@$(POD_IP):8000@$(MODEL)"}'
      - {op: add, path: /spec/template/spec/containers/0/ports/-, value: {name: kv-events, containerPort: 5557}}
