apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-encode
spec:
  replicas: 2
  selector:
    matchLabels: {app: pdserve, role: encode}
  strategy:
    # An old pod goes first, since a new one may need its GPU.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # Covers a drain and the startup probe.
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: {app: pdserve, role: encode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: encode
          image: pdserve-worker
          args:
            - encode
            - $(MODEL)
            - --host=0.0.0.0
            - --port=9000
            - --metrics-port=9090
            - --grace=30
            - --log-format=json
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-client-ca=/tls/ca.crt
            - --max-model-len=$(MAX_MODEL_LEN)
          envFrom:
            - configMapRef: {name: pdserve-model}
          env:
            - {name: HF_HOME, value: /var/cache/models}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: pdserve-hf-token, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # The ports open once the model has loaded.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /var/cache/models}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - name: tls
          secret: {secretName: pdserve-tls}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pdserve-encode
spec:
  # Headless: the name resolves to every pod. Routers judge readiness themselves, and sooner.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: pdserve, role: encode}
  ports:
    - {name: grpc, port: 9000}
