apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-picker
spec:
  # Its record of what each pod has cached is its own, so a second replica would see half of it.
  replicas: 1
  selector:
    matchLabels: {app: pdserve-picker}
  template:
    metadata:
      labels: {app: pdserve-picker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      serviceAccountName: pdserve-picker
      # Answers stream through the picker.
      terminationGracePeriodSeconds: 135
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
          args:
            - --pool-name=pdserve
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/picker-config.yaml
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --metrics-port=9090
            - --metrics-endpoint-auth=false
            # Workers report twice a second. The default of 50 ms would only cost the sidecars CPU.
            - --refresh-metrics-interval=250ms
            - --drain-timeout=120s
            - --enable-pprof=false
            - --tracing=false
            - --zap-encoder=json
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext: {runAsNonRoot: true}
          # Its gRPC health fails while it drains, under every service name.
          livenessProbe:
            tcpSocket: {port: health}
            initialDelaySeconds: 10
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: pdserve-picker}
---
apiVersion: v1
kind: Service
metadata:
  name: pdserve-picker
spec:
  selector: {app: pdserve-picker}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pdserve-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pdserve-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  # It watches these wherever their definitions are installed.
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pdserve-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pdserve-picker}
subjects:
  - {kind: ServiceAccount, name: pdserve-picker}
