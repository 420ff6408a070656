apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-pair
spec:
  replicas: 2
  selector:
    matchLabels: {app: pdserve, role: pair}
  strategy:
    # An old pod goes first, since a new one may need its GPUs.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # Covers a drain and the startup probe.
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: {app: pdserve, role: pair}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # Covers the pause before the stop, and --grace. No other pod can resume this one's streams.
      terminationGracePeriodSeconds: 150
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        # The metrics port is the router's, and monitoring goes by this name.
        - name: router
          image: pdserve-worker
          args:
            - up
            - $(MODEL)
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            - --metrics-port=9090
            - --grace=120
            - --log-format=json
            - --log-dir=/logs/pdserve
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --api-key-file=/api-key/key
            - --max-model-len=$(MAX_MODEL_LEN)
          envFrom:
            - configMapRef: {name: pdserve-model}
          env:
            - {name: HF_HOME, value: /var/cache/models}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: pdserve-hf-token, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: front-grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "9", memory: 49Gi}
            limits: {nvidia.com/gpu: 2}
          startupProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Callers keep coming until the pod's removal has reached every load balancer.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: models, mountPath: /var/cache/models}
            - {name: logs, mountPath: /logs}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: api-key, mountPath: /api-key, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: logs, emptyDir: {}}
        - name: tls
          secret: {secretName: pdserve-tls}
        - name: api-key
          secret: {secretName: pdserve-api-key}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pdserve
spec:
  selector: {app: pdserve, role: pair}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdserve-pair
spec:
  selector:
    matchLabels: {app: pdserve, role: pair}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdserve
spec:
  podSelector:
    matchLabels: {app: pdserve}
  policyTypes: [Ingress]
  ingress:
    # Label the namespaces of your callers, and of Prometheus.
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/caller: "true"}
      ports:
        - {port: 8000}
        - {port: 50051}
    - from:
        - namespaceSelector:
            matchLabels: {pdserve/monitoring: "true"}
      ports:
        - {port: 9090}
