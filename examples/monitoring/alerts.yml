groups:
  - name: multigraft
    rules:
      - alert: MultigraftDown
        expr: up{job="multigraft"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: MultigraftServerErrors
        expr: |
          sum by (instance) (rate(multigraft:responses_total{status=~"5.."}[5m]))
            / sum by (instance) (rate(multigraft:responses_total[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails or turns away {{ $value | humanizePercentage }} of requests."

      # An adapter's series begins with its first error, which increase() alone would miss. So a
      # series that is new, on a server that was already being scraped, counts whole.
      - record: multigraft:adapter_errors:increase10m
        expr: |
          (
            multigraft:adapter_errors_total unless multigraft:adapter_errors_total offset 10m
              and on (job, instance) up offset 10m
          ) or increase(multigraft:adapter_errors_total[10m])

      - alert: MultigraftAdapterOnlyFails
        expr: |
          sum by (instance, tenant, adapter) (multigraft:adapter_errors:increase10m{adapter!="(other)"}) > 0
            unless sum by (instance, tenant, adapter) (
              multigraft:finished_samples_total{finished_reason=~"stop|length"}
                unless multigraft:finished_samples_total offset 10m
                or increase(multigraft:finished_samples_total{finished_reason=~"stop|length"}[10m])
            ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Every recent request for {{ $labels.adapter }} has failed. The log has the reasons."

      - alert: MultigraftTenantMostlyFails
        expr: |
          sum by (instance, tenant) (rate(multigraft:responses_total{tenant!="", status=~"[45].."}[10m]))
            / sum by (instance, tenant) (rate(multigraft:responses_total[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests of {{ $labels.tenant }} fail."

      - alert: MultigraftSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over {{ $value | humanizeDuration }} for its first token."

      - alert: MultigraftCacheFull
        expr: rate(vllm:num_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} keeps preempting requests, since its KV cache is full."

      - alert: MultigraftAdaptersDoNotFit
        expr: |
          rate(multigraft:adapter_evictions_total[10m])
            / rate(multigraft:adapter_cache_queries_total[10m]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "On engine {{ $labels.engine }}, most requests evict an adapter to load their own."

      - alert: MultigraftLogLinesDropped
        expr: increase(multigraft:log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped log lines, since nothing reads them fast enough."
