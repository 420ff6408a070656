apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: pdserve
spec:
  # Not `app` alone: the picker takes any pod that has no role label for a decode pod.
  selector:
    matchLabels: {pdserve/pool: pdserve}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: pdserve-picker
    port: {number: 9002}
    # Left to itself, a gateway would send requests to prefill pods too, and they have no HTTP front.
    failureMode: FailClose
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: pdserve
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - {method: POST, path: {type: Exact, value: /v1/chat/completions}}
        - {method: POST, path: {type: Exact, value: /v1/completions}}
        - {method: POST, path: {type: Exact, value: /v1/responses}}
        - {method: POST, path: {type: Exact, value: /v1/messages}}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: pdserve}
      # No limit, since an answer may stream for minutes.
      timeouts: {request: 0s}
    # The picker sends what it cannot schedule, such as GET /v1/models, to a random pod of either role.
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: Exact, value: /version}
      filters:
        - type: RequestHeaderModifier
          requestHeaderModifier:
            remove: [x-prefiller-host-port, x-llm-d-prefiller-host-port]
      backendRefs:
        - {name: pdserve-sidecar, port: 8000}
