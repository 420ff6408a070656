apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-router
spec:
  selector:
    matchLabels: {app: pdserve, role: router}
  template:
    metadata:
      labels: {app: pdserve, role: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # Covers the pause before the stop, and --grace.
      terminationGracePeriodSeconds: 135
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: router
          image: pdserve-router
          args:
            - router
            - --prefill=pdserve-prefill:9000
            - --decode=pdserve-decode:9000
            - --grace=120
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            - --metrics-port=9090
            - --log-format=json
            - --api-key-file=/api-key/key
            - --worker-tls-ca=/tls/ca.crt
            - --worker-tls-cert=/tls/tls.crt
            - --worker-tls-key=/tls/tls.key
            - --worker-tls-server-name=pdserve
          ports:
            - {name: http, containerPort: 8000}
            - {name: front-grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "1", memory: 1Gi}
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
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: api-key, mountPath: /api-key, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: pdserve-tls}
        - name: api-key
          secret: {secretName: pdserve-api-key}
---
apiVersion: v1
kind: Service
metadata:
  name: pdserve
spec:
  selector: {app: pdserve, role: router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
# A router is one process on one core.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pdserve-router
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: pdserve-router}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: pdserve_open_requests}
        target: {type: AverageValue, averageValue: "500"}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdserve-router
spec:
  selector:
    matchLabels: {app: pdserve, role: router}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
