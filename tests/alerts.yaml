# For `promtool test rules`.
rule_files: [../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'svctrace_failures_total{instance="n1",cause="rule-drop",service="shop/db"}', values: _x20 1x40}
      - {series: 'svctrace_flows_total{instance="n1",verdict="ok",service="shop/db"}', values: 0+100x60}
      - {series: 'svctrace_flows_total{instance="n1",verdict="failed",service="shop/db"}', values: 0x19 1x40}
      - {series: 'svctrace_flows_total{instance="n1",verdict="failed",service="shop/cart"}', values: 0+10x60}
    promql_expr_test:
      # One failure is seen, and does not make a Service a failing one.
      - expr: count by (alertname, service) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="SvctraceFailureSeen",service="shop/db"}', value: 1}
          - {labels: '{alertname="SvctraceServiceFailing",service="shop/cart"}', value: 1}
      - expr: ALERTS{service="shop/db"}
        eval_time: 50m
        exp_samples: []
