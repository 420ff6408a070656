apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # The controller makes a Service of this name, so it cannot be pdserve-decode.
  name: pdserve-decode-hosts
spec:
  replicas: 1
  # The leader turns ready only once its followers have joined, so they cannot wait for that.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    # An old group goes first, since a new one may need its GPUs.
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}
  leaderWorkerTemplate:
    size: 2
    # The hosts of one engine cannot restart one by one.
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: pdserve, role: decode}
        annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
      spec:
        terminationGracePeriodSeconds: 90
        securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: decode
            image: pdserve-worker
            args:
              - decode
              - $(MODEL)
              - --host=0.0.0.0
              - --port=9000
              - --kv-host=$(POD_IP)
              - --kv-port=5600
              - --follower-port=5590
              - --metrics-port=9090
              - --grace=30
              - --log-format=json
              - --tls-cert=/tls/tls.crt
              - --tls-key=/tls/tls.key
              - --tls-client-ca=/tls/ca.crt
              - --max-model-len=$(MAX_MODEL_LEN)
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            envFrom:
              - configMapRef: {name: pdserve-model}
            env:
              - {name: HF_HOME, value: /var/cache/models}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: pdserve-hf-token, key: token, optional: true}
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            ports:
              - {name: grpc, containerPort: 9000}
              - {name: kv, containerPort: 5600}
              - {name: followers, containerPort: 5590}
              - {name: metrics, containerPort: 9090}
            resources:
              requests: {cpu: "32", memory: 192Gi}
              limits: {nvidia.com/gpu: 8}
            startupProbe:
              httpGet: {path: /health, port: metrics}
              periodSeconds: 5
              failureThreshold: 720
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
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
    workerTemplate:
      metadata:
        labels: {app: pdserve, role: decode}
      spec:
        # A follower stays until its leader has drained.
        terminationGracePeriodSeconds: 90
        securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: decode
            image: pdserve-worker
            args:
              - decode
              - $(MODEL)
              - --host=0.0.0.0
              - --kv-host=$(POD_IP)
              - --kv-port=5600
              - --follower-port=5590
              - --metrics-port=9090
              - --grace=30
              - --log-format=json
              - --max-model-len=$(MAX_MODEL_LEN)
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --headless
            envFrom:
              - configMapRef: {name: pdserve-model}
            env:
              - {name: HF_HOME, value: /var/cache/models}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: pdserve-hf-token, key: token, optional: true}
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            ports:
              - {name: kv, containerPort: 5600}
              - {name: metrics, containerPort: 9090}
            resources:
              requests: {cpu: "32", memory: 192Gi}
              limits: {nvidia.com/gpu: 8}
            startupProbe:
              httpGet: {path: /health, port: metrics}
              periodSeconds: 5
              failureThreshold: 120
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
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: models, emptyDir: {}}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
