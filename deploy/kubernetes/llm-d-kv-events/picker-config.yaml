apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: core-metrics-extractor
    parameters:
      engineConfigs:
        # vLLM's own gauges miss prompts whose media is being processed, and are split by data-parallel rank.
        - name: pdserve-prefill
          queuedRequestsSpec: pdserve_worker_requests
          kvUsageSpec: pdserve_worker_kv_usage_ratio
          cacheInfoSpec: vllm:cache_config_info
  - type: token-producer
    parameters:
      modelName: tokenizer
      vllm: {url: "http://127.0.0.1:8100"}
  - type: endpoint-notification-source
  - type: precise-prefix-cache-producer
    parameters:
      kvEventsConfig:
        discoverPods: true
        podDiscoveryConfig: {socketPort: 5557}
  - type: prefix-cache-scorer
    parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: prefill-filter
  - type: decode-filter
  - type: max-score-picker
  # A request that skipped prefill would have decode process its media.
  - type: always-disagg-pd-decider
  - type: disagg-profile-handler
    parameters:
      deciders: {prefill: always-disagg-pd-decider}
dataLayer:
  sources:
    - pluginRef: endpoint-notification-source
      extractors:
        - {pluginRef: precise-prefix-cache-producer}
schedulingProfiles:
  - name: prefill
    plugins:
      - {pluginRef: prefill-filter}
      - {pluginRef: prefix-cache-scorer, weight: 3}
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: max-score-picker}
  - name: decode
    plugins:
      - {pluginRef: decode-filter}
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 2}
      - {pluginRef: prefix-cache-scorer, weight: 1}
      - {pluginRef: max-score-picker}
