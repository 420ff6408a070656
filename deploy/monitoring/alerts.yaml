# One alert for each failure in docs/operation.md that calls for action.
groups:
  - name: pdserve
    rules:
      # A series with a label starts at its first event, which increase() would miss. So a young series counts in full.
      - record: pdserve:resumes:increase5m
        expr: |
          sum by (namespace, cause) (
            (pdserve_resumes_total and time() - pdserve_resumes_created < 300)
            or increase(pdserve_resumes_total[5m])
          )
      - record: pdserve:requests:increase5m
        expr: |
          sum by (namespace, outcome) (
            (pdserve_requests_total and time() - pdserve_requests_created < 300)
            or increase(pdserve_requests_total[5m])
          )
      - record: pdserve:identities:increase5m
        expr: |
          sum by (namespace, outcome) (
            (pdserve_identities_total and time() - pdserve_identities_created < 300)
            or increase(pdserve_identities_total[5m])
          )
      - record: pdserve:requests:share5m
        expr: |
          pdserve:requests:increase5m / on (namespace) group_left sum by (namespace) (pdserve:requests:increase5m)

      - alert: PdserveNoRouter
        expr: absent(pdserve_workers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router can be scraped
          description: Check that the routers run, and that Prometheus's namespace has the label pdserve/monitoring=true.
      - alert: PdserveNoWorker
        expr: max by (namespace, role) (pdserve_workers{role!="encode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router has a {{ $labels.role }} worker
          description: See `pdserve status`. --decode-fallback lets decode stand in for prefill.
      - alert: PdserveProcessDown
        # A worker's port is closed until its model has loaded, so only one that has been up counts.
        expr: up{job="pdserve"} == 0 and max_over_time(up{job="pdserve"}[1h]) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.container }} at {{ $labels.instance }} has stopped answering"
          description: Read its log. A worker that is restarted on the same ports rejoins.
      - alert: PdserveWorkerLeftOut
        # A sidecar has only the decode worker of its own pod.
        expr: |
          (
            pdserve_workers < on (namespace, role) group_left
            count by (namespace, role) (label_replace(pdserve_worker_requests, "role", "$1", "container", "(.*)"))
          )
          unless (pdserve_workers{role="decode"} > 0 and on (namespace, pod) pdserve_worker_requests)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The router at {{ $labels.instance }} does not use every {{ $labels.role }} worker that runs
          description: "`pdserve status` says why."
      - alert: PdserveWorkerOut
        # A worker that is taken out again and again counts, although it is back in between.
        expr: max by (namespace, role, address, cause) (max_over_time(pdserve_workers_out[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.address }} was taken out for {{ $labels.cause }} failures"
          description: It fails where its peers succeed. `pdserve status` has the error. It returns once a probe passes.
      - alert: PdserveWorkerLost
        expr: pdserve:resumes:increase5m{cause="worker_lost"} > 0
        labels: {severity: warning}
        annotations:
          summary: A worker died or froze, and its requests were resumed
          description: Read its log. The router's log names it.
      - alert: PdservePreempting
        expr: pdserve:resumes:increase5m{cause="preempted"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running answers keep outgrowing decode's cache
          description: Add decode workers or KV memory, or lower decode's --max-num-seqs.
      - alert: PdserveTransfersFailing
        expr: pdserve:resumes:increase5m{cause="kv_load_failed"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV transfers keep failing
          description: Check --kv-host, and the network between the workers. On a slow link, raise --kv-lease.
      - alert: PdserveHandoffsExpiring
        expr: pdserve:resumes:increase5m{cause="handoff_refused"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Hand-offs keep expiring before they reach decode
          description: Look for a stalled prefill worker or router, or raise --kv-lease.
      - alert: PdservePrefillCacheFull
        expr: pdserve_worker_kv_usage_ratio{container="prefill"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of the prefill worker at {{ $labels.instance }} stays full
          description: It holds KV that decode has not read. Check the decode workers, and the link to them.
      - alert: PdserveMediaReprocessed
        expr: pdserve:identities:increase5m{outcome="dropped"} > 0
        labels: {severity: info}
        annotations:
          summary: Decode had to process media again
          description: Answers are the same, but slower. Report it, with the traceback in the worker's log.
      - alert: PdserveMediaForgotten
        expr: pdserve:requests:share5m{outcome="media_unknown"} > 0.05
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Callers often name media that no worker has any more
          description: Raise --mm-processor-cache-gb.
      - alert: PdserveQueueing
        expr: sum by (namespace, role) (pdserve_queued_for_role) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting in the routers for {{ $labels.role }} workers
          description: Add workers of that role.
      - alert: PdserveOverloaded
        expr: pdserve:requests:share5m{outcome="overloaded"} > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away with a 429"
          description: Add workers of the role that pdserve_queued_for_role names. A key's own limits also give a 429.
      - alert: PdserveRequestsFailing
        expr: sum by (namespace) (pdserve:requests:share5m{outcome=~"unavailable|diverged|internal"}) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with a 503 or a 500"
          description: The router's log gives each one's cause and request id.
