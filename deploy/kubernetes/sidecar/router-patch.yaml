# Adds a router to each decode pod. An outside scheduler picks the pod, and names the prefill worker in a header.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdserve-decode
spec:
  template:
    spec:
      # With no other decode worker to resume on, the pod has to finish its streams.
      terminationGracePeriodSeconds: 150
      containers:
        - name: decode
          lifecycle:
            preStop:
              sleep: {seconds: 110}
        - name: router
          image: pdserve-router
          args:
            - router
            - --sidecar
            - --prefill=pdserve-prefill:9000
            - --decode=127.0.0.1:9000
            - --grace=100
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            - --metrics-port=9091
            - --log-format=json
            - --api-key-file=/api-key/key
            - --worker-tls-ca=/tls/ca.crt
            - --worker-tls-cert=/tls/tls.crt
            - --worker-tls-key=/tls/tls.key
            - --worker-tls-server-name=pdserve
          ports:
            - {name: http, containerPort: 8000}
            - {name: front-grpc, containerPort: 50051}
            - {name: router-metrics, containerPort: 9091}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          livenessProbe:
            httpGet: {path: /health, port: router-metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: router-metrics}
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
        - name: api-key
          secret: {secretName: pdserve-api-key}
