# Gives every worker RDMA. Add it to a shape with `components: [../rdma]`, and put the resource that your cluster's
# device plugin offers in place of rdma/ib.
#
# RDMA pins more memory than a container may lock without IPC_LOCK, and Kubernetes passes a capability only to root.
# So the container starts as root, and setpriv at once becomes the image's user, keeping that one capability.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: pdserve-(prefill|decode)}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1ib, value: 1}
      - op: add
        path: /spec/template/spec/containers/0/command
        value: [setpriv, --reuid=10001, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, pdserve]
      - op: add
        path: /spec/template/spec/containers/0/securityContext
        value:
          runAsNonRoot: false
          runAsUser: 0
          runAsGroup: 10001
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
  - target: {kind: LeaderWorkerSet}
    patch: |
      - {op: add, path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/resources/limits/rdma~1ib, value: 1}
      - {op: add, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/resources/limits/rdma~1ib, value: 1}
      - op: add
        path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/command
        value: &command [setpriv, --reuid=10001, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, pdserve]
      - {op: add, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/command, value: *command}
      - op: add
        path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/securityContext
        value: &context
          runAsNonRoot: false
          runAsUser: 0
          runAsGroup: 10001
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [IPC_LOCK, SETUID]}
      - {op: add, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/securityContext, value: *context}
