# To match events, the picker needs each prompt's tokens. It cannot ask a sidecar, since it sends no API key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-picker
spec:
  template:
    spec:
      containers:
        - name: tokenizer
          image: vllm/vllm-openai-cpu:v0.36.0
          command: [vllm, launch, render]
          args:
            - $(MODEL)
            - --served-model-name=tokenizer
            - --max-model-len=$(MAX_MODEL_LEN)
            - --host=127.0.0.1
            - --port=8100
            # It sees requests before any key is checked, so it must not fetch their URLs.
            - --allowed-media-domains=none.invalid
          envFrom:
            - configMapRef: {name: pdserve-model}
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: pdserve-hf-token, key: token, optional: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
