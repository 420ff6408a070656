# Both workers and their router in one container, the only way in which Kubernetes lets two workers use CUDA IPC.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pair.yaml]
configMapGenerator:
  - name: pdserve-model
    literals:
      - MODEL=Qwen/Qwen3-VL-8B-Instruct
      - MAX_MODEL_LEN=32768
