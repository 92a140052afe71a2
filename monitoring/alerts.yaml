# Prometheus alert rules for radixkv replicas and their router. The limits are starting points.
groups:
  - name: radixkv
    rules:
      - alert: RadixkvReplicaGone
        # A replaced pod has a new address, so the second line knows a replica by its pod's name.
        expr: >-
          up == 0 and on (job, instance) max_over_time(radixkv_mode[14d])
          or up == 0 and on (job, namespace, pod) max_over_time(radixkv_mode{pod!=""}[14d])
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The replica at {{ $labels.instance }} is down."
      - alert: RadixkvLedgerStalled
        expr: radixkv_ledger_stalled_seconds > 10 or increase(radixkv_ledger_withheld_answers_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot record usage, so it refuses requests. Check the disk under `state`."
      - alert: RadixkvLedgerDamaged
        expr: increase(radixkv_ledger_damaged_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The ledger of {{ $labels.instance }} was deleted or damaged, so past usage may be missing."
      - alert: RadixkvTierUnhealthy
        expr: max by (job, instance, tier) (radixkv_tier_state{state!~"ok|disabled"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tier }} on {{ $labels.instance }} is not ok. What it cannot supply is recomputed."
      - alert: RadixkvCorruptBlocks
        expr: increase(radixkv_tier_corrupt_blocks_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Blocks in {{ $labels.tier }} on {{ $labels.instance }} failed their checksum. None was used."
      - alert: RadixkvRestoresTimingOut
        expr: >-
          sum by (job, instance) (rate(radixkv_misses_total{reason="deadline"}[15m]))
          > 0.05 * sum by (job, instance) (rate(radixkv_requests_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.instance }} give up on a read. A lower tier is slow."
      - alert: RadixkvHitRateHalved
        expr: >-
          rate(radixkv_matched_tokens_total[30m]) / rate(radixkv_prompt_tokens_total[30m])
          < 0.5 * rate(radixkv_matched_tokens_total[6h]) / rate(radixkv_prompt_tokens_total[6h])
          and rate(radixkv_prompt_tokens_total[30m]) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate on {{ $labels.instance }} has halved. `radixkv explain` finds a changed prompt."
      - alert: RadixkvCacheTooSmall
        expr: >-
          sum by (job, instance) (rate(radixkv_missed_tokens_total{reason=~"evicted|no_room"}[1h]))
          > 0.2 * sum by (job, instance) (rate(radixkv_prompt_tokens_total[1h]))
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} recomputes over 20% of its prompt tokens for want of room. Run `radixkv plan`."
      - alert: RadixkvHoldsRefused
        expr: increase(radixkv_prompt_cache_refused_holds_total[30m]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} had no room to keep a prefix that a client asked it to keep."
      - alert: RadixkvLogDropping
        expr: increase(radixkv_log_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is dropping lines of its decision log."
      - alert: RadixkvSemanticCacheBypassed
        expr: >-
          sum by (job, instance) (rate(radixkv_semantic_bypassed_total{kind=~"busy|error"}[15m]))
          > 0.1 * sum by (job, instance) (rate(radixkv_semantic_requests_total[15m]))
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The embedder on {{ $labels.instance }} is overloaded or failing for over 10% of chat requests."
      - alert: RadixkvRouterHostNotReady
        expr: radixkv_router_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} is sending nothing to {{ $labels.host }}."
      - alert: RadixkvCompressionDisagrees
        expr: >-
          sum by (job, instance) (increase(radixkv_quality_agreed_tokens_total[1h]))
          < 0.95 * (sum by (job, instance) (increase(radixkv_quality_tokens_total[1h])) > 1000)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Answers from compressed KV on {{ $labels.instance }} agree with a cold prefill on under 95% of tokens."
