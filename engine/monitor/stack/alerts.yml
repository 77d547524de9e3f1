groups:
  - name: azr
    rules:
      - alert: AzrDown
        # Of the runs that have used an address, only the latest counts.
        expr: >
          last_over_time(azr_steps_finished[1h]) < last_over_time(azr_steps_planned[1h]) - 3
          and on (instance, run) topk by (instance) (1, last_over_time(azr_last_step_timestamp_seconds[1h]))
          and on (instance) up{job="azr"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} has stopped well before its last step.

      - alert: AzrStalled
        expr: time() - azr_last_step_timestamp_seconds > 900 unless on (instance) azr_busy_ratio{part="evaluation"} > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No step of {{ $labels.run }} has finished for 15 minutes.

      - alert: AzrIdleGpu
        expr: avg_over_time(azr_gpu_utilization_ratio[15m]) < 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.run }} is mostly idle. See the bottleneck, and `azr plan`.

      - alert: AzrCollapse
        expr: >
          avg_over_time(azr_ignores_input_ratio[5m]) > 0.5
          or avg_over_time(azr_distinct_program_ratio[5m]) < 0.2
          or avg_over_time(azr_learnable_ratio[5m]) < 0.05
          or avg_over_time(azr_new_task_ratio[5m]) < 0.1
          or avg by (instance, job, run) (avg_over_time(azr_entropy_nats[5m])) < 0.02
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.run }}, the tasks have stopped teaching, or the policy has almost no entropy left. See the graph "Collapse".

      - alert: AzrLogprobMismatch
        expr: azr_fresh_mismatch_nats{precision="float32"} > 0.001 or azr_fresh_mismatch_nats{precision="bfloat16"} > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.run }}, a sampler's logprobs on the same version are further from the learner's than arithmetic explains.

      - alert: AzrFlaggedReasoning
        expr: increase(azr_flags_total{category="reasoning"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A response in {{ $labels.run }} was flagged for its reasoning. Read it with `azr inspect RUN flags`.
