apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pdserve-kv
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1000Gi}
