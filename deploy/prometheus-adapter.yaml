# Values for the prometheus-adapter chart. They publish the metric that our chart's autoscaler reads: a pod's mean
# wait in the queue. The floor under the divisor makes that 0 for an idle pod, where it would be NaN.
rules:
  custom:
    - seriesQuery: convserve_queue_seconds_sum{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: convserve_mean_queue_seconds
        matches: .*
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(convserve_queue_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(convserve_queue_seconds_count{<<.LabelMatchers>>}[2m])), 0.001)
