rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy run, which then finishes
    interval: 1m
    input_series:
      - {series: 'up{job="azr",instance="a"}', values: 1x50 0x20}
      - {series: 'azr_steps_finished{instance="a"}', values: 0+1x50 stale}
      - {series: 'azr_steps_planned{instance="a"}', values: 51x50 stale}
      - {series: 'azr_last_step_timestamp_seconds{instance="a"}', values: 0+60x50 stale}
      - {series: 'azr_gpu_utilization_ratio{instance="a",gpu="0"}', values: 0.9x50 stale}
      - {series: 'azr_new_task_ratio{instance="a"}', values: 0.7x50 stale}
      - {series: 'azr_entropy_nats{instance="a"}', values: 0.5x50 stale}
      - {series: 'azr_logprob_mismatch_nats{instance="a"}', values: 0.5x50 stale}
      - {series: 'azr_fresh_mismatch_nats{instance="a",precision="bfloat16"}', values: 0.04x50 stale}
      - {series: 'azr_flags_total{instance="a",category="reasoning"}', values: 2x50 stale}
      - {series: 'azr_flags_total{instance="a",category="language"}', values: 0+1x50 stale}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 45m, exp_samples: []}
      - {expr: count(ALERTS), eval_time: 65m, exp_samples: []}

  - name: a run in which everything goes wrong, and which then dies
    interval: 1m
    input_series:
      - {series: 'up{job="azr",instance="a"}', values: 1x50 0x20}
      - {series: 'azr_steps_finished{instance="a"}', values: 7x50 stale}
      - {series: 'azr_steps_planned{instance="a"}', values: 500x50 stale}
      - {series: 'azr_last_step_timestamp_seconds{instance="a"}', values: 0x50 stale}
      - {series: 'azr_gpu_utilization_ratio{instance="a",gpu="0"}', values: 0.1x50 stale}
      - {series: 'azr_new_task_ratio{instance="a"}', values: 0.02x50 stale}
      - {series: 'azr_fresh_mismatch_nats{instance="a",precision="float32"}', values: 0.004x50 stale}
      - {series: 'azr_flags_total{instance="a",category="reasoning"}', values: 0x30 1x19 stale}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="AzrStalled"}', value: 1}
          - {labels: '{alertname="AzrIdleGpu"}', value: 1}
          - {labels: '{alertname="AzrCollapse"}', value: 1}
          - {labels: '{alertname="AzrLogprobMismatch"}', value: 1}
          - {labels: '{alertname="AzrFlaggedReasoning"}', value: 1}
      - expr: count(ALERTS{alertname="AzrDown",alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a run that was stopped early, and a later one at its address that finishes
    interval: 1m
    input_series:
      - {series: 'up{job="azr",instance="a"}', values: 1x30 0x20}
      - {series: 'azr_steps_finished{instance="a",run="early"}', values: 7x9 stale}
      - {series: 'azr_steps_planned{instance="a",run="early"}', values: 500x9 stale}
      - {series: 'azr_last_step_timestamp_seconds{instance="a",run="early"}', values: 0+60x9 stale}
      - {series: 'azr_steps_finished{instance="a",run="late"}', values: _x10 0+1x20 stale}
      - {series: 'azr_steps_planned{instance="a",run="late"}', values: _x10 21x20 stale}
      - {series: 'azr_last_step_timestamp_seconds{instance="a",run="late"}', values: _x10 600+60x20 stale}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 45m, exp_samples: []}

  - name: entropy collapses during a long evaluation
    interval: 1m
    input_series:
      - {series: 'azr_last_step_timestamp_seconds{instance="a"}', values: 0x50}
      - {series: 'azr_busy_ratio{instance="a",part="evaluation"}', values: 0.8x50}
      - {series: 'azr_entropy_nats{instance="a"}', values: 0.001x50}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{alertname="AzrCollapse"}', value: 1}]
