groups:
  - name: leakline
    rules:
      - alert: TrainingJobWillRunOutOfMemory
        expr: leakline_time_to_oom_seconds < 2 * 3600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            pid {{ $labels.pid }} on {{ $labels.instance }} runs out of {{ $labels.memory }} memory in
            {{ $value | humanizeDuration }}. `leakline follow {{ $labels.trace }}` names the line.
