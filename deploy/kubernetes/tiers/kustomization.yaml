# Keeps the prefill workers' KV in RAM, and on one volume that they all share. Add it to a shape with
# `components: [../tiers]`. It needs a storage class that has ReadWriteMany and file locks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment, name: pdserve-prefill}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-offloading-size=64}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-cache-dir=/kv/cache}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-cache-dir-size=900}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: kv, mountPath: /kv}}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: kv, persistentVolumeClaim: {claimName: pdserve-kv}}}
      # The RAM tier lies in shared memory.
      - {op: test, path: /spec/template/spec/volumes/2/name, value: shm}
      - {op: replace, path: /spec/template/spec/volumes/2/emptyDir/sizeLimit, value: 72Gi}
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 88Gi}
