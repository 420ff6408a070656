# What all shapes share. Apply one of the folders beside this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill.yaml, decode.yaml, autoscaling.yaml, disruption.yaml, network-policy.yaml]
configMapGenerator:
  - name: pdserve-model
    literals:
      - MODEL=Qwen/Qwen3-VL-8B-Instruct
      - MAX_MODEL_LEN=32768
