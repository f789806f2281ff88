# Prometheus rules for `svctrace watch`. They take its job to be called svctrace.
groups:
  - name: svctrace
    rules:
      - alert: SvctraceServiceFailing
        expr: |
          sum by (instance, service) (rate(svctrace_flows_total{verdict="failed", service!="none"}[5m]))
            / sum by (instance, service) (rate(svctrace_flows_total[5m])) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the flows to {{ $labels.service }} fail on {{ $labels.instance }}"
          description: "`svctrace cluster --incidents` says why."
      # A series starts at 1, which increase() alone would miss.
      - alert: SvctraceFailureSeen
        expr: |
          increase(svctrace_failures_total[15m]) > 0
            or (svctrace_failures_total unless svctrace_failures_total offset 15m)
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.cause }} for {{ $labels.service }} on {{ $labels.instance }}"
          description: "`svctrace explain {{ $labels.cause }}` describes it, and the node has an incident of it."
      - alert: SvctraceLosingEvents
        expr: rate(svctrace_lost_events_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "svctrace cannot keep up on {{ $labels.instance }}, and may miss failures"
          description: "Give it more processor time, or a --filter."
      - alert: SvctraceCannotRecord
        expr: increase(svctrace_incident_errors_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "svctrace cannot write its incidents on {{ $labels.instance }}"
          description: "Its log says why. Failures are still counted."
      - alert: SvctraceDown
        expr: up{job="svctrace"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "svctrace does not answer on {{ $labels.instance }}"
