# Values for the prometheus-adapter chart. They give the autoscaler its metric: the mean time that
# a pod's runs waited for a stream. An idle pod reports 0, since a missing value slows scaling down.
rules:
  custom:
    - seriesQuery: kernelserve_ready{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^kernelserve_ready$, as: kernelserve_queue_wait_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(kernelserve_phase_seconds_sum{phase="queue", <<.LabelMatchers>>}[2m]))
        / (sum by (<<.GroupBy>>) (rate(kernelserve_phase_seconds_count{phase="queue", <<.LabelMatchers>>}[2m])) > 0)
        or 0 * sum by (<<.GroupBy>>) (kernelserve_ready{<<.LabelMatchers>>})
