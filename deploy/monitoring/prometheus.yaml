# Add the job and the rule file to your Prometheus. The alerts, the dashboard and the adapter's rules read the labels
# `namespace`, `pod` and `container`, and the alerts also the job's name.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: pdserve
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app=pdserve}
    relabel_configs:
      # A decode pod with a sidecar has both.
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics|router-metrics
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_container_name], target_label: container}
    metric_relabel_configs:
      # A sidecar repeats its worker's gauges for llm-d's picker. Sums would count them twice.
      - source_labels: [container, __name__]
        regex: router;vllm:.*
        action: drop
