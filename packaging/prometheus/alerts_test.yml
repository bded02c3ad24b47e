rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: leakline_time_to_oom_seconds{instance="gpu-1", trace="t0000001", pid="7", memory="host"}
        values: 7500-60x30
    alert_rule_test:
      - {eval_time: 10m, alertname: TrainingJobWillRunOutOfMemory, exp_alerts: []}
      - eval_time: 20m
        alertname: TrainingJobWillRunOutOfMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: gpu-1, trace: t0000001, pid: "7", memory: host}
            exp_annotations:
              summary: pid 7 on gpu-1 runs out of host memory in 1h 45m 0s. `leakline follow t0000001` names the line.
