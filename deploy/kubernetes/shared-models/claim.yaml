apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pdserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
