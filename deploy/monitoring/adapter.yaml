# Values for prometheus-adapter's Helm chart. They serve the metrics that the manifests' autoscalers read.
rules:
  custom:
    - seriesQuery: '{__name__=~"pdserve_open_requests|pdserve_worker_requests|pdserve_worker_kv_usage_ratio",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external:
    - seriesQuery: '{__name__=~"pdserve_queued_for_role|pdserve_queued_requests",namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum by (namespace) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
