# promtool test rules deploy/prometheus/alerts_test.yaml
# Each alert must fire for `bad`, not before its time, and never for the near miss `good`.
rule_files: [alerts.yaml]

tests:
  - name: one ready replica is enough
    interval: 1m
    input_series:
      - series: 'kernelserve_ready{job="kernelserve", instance="good"}'
        values: 1x10 stale
      - series: 'kernelserve_ready{job="kernelserve", instance="bad"}'
        values: 0x30
    alert_rule_test:
      - {alertname: KernelserveNoReadyReplica, eval_time: 10m}
      - {alertname: KernelserveNoReadyReplica, eval_time: 15m}
      - alertname: KernelserveNoReadyReplica
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica accepts calls."}

  - name: a restart is not an outage
    interval: 1m
    input_series:
      - series: 'up{job="kernelserve", instance="good"}'
        values: 1 0 0 1x7
      - series: 'up{job="kernelserve", instance="bad"}'
        values: 0x10
    alert_rule_test:
      - {alertname: KernelserveReplicaDown, eval_time: 4m}
      - alertname: KernelserveReplicaDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad does not answer scrapes."}

  - name: preloading may take a while
    interval: 1m
    input_series:
      - series: 'kernelserve_ready{job="kernelserve", instance="good"}'
        values: 0x10 1x10
      - series: 'kernelserve_ready{job="kernelserve", instance="bad"}'
        values: 0x20
    alert_rule_test:
      - {alertname: KernelserveReplicaNotReady, eval_time: 14m}
      - alertname: KernelserveReplicaNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad runs, but accepts no calls."}

  - name: only a recent restart counts
    interval: 1m
    input_series:
      - series: 'kernelserve_restarts_total{job="kernelserve", instance="good"}'
        values: 2x30
      - series: 'kernelserve_restarts_total{job="kernelserve", instance="bad"}'
        values: 0x4 _ 1x25
    alert_rule_test:
      - {alertname: KernelserveWorkerRestarted, eval_time: 4m}
      - {alertname: KernelserveWorkerRestarted, eval_time: 25m}
      - alertname: KernelserveWorkerRestarted
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad lost a worker, and its resident tensors."}

  - name: three restarts are a loop
    interval: 1m
    input_series:
      - series: 'kernelserve_start_time_seconds{job="kernelserve", instance="good"}'
        values: 0x4 300x4 600x10
      - series: 'kernelserve_start_time_seconds{job="kernelserve", instance="bad"}'
        values: 0x4 300x4 600x4 900x5
    alert_rule_test:
      - {alertname: KernelserveRestartLoop, eval_time: 14m}
      - alertname: KernelserveRestartLoop
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad restarted 3 times in 30 minutes."}

  - name: callers' mistakes are not the server's
    interval: 1m
    input_series:
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="INVALID_ARGUMENT"}'
        values: 0+995x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="INTERNAL"}'
        values: 0+5x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="bad", status="OK"}'
        values: 0+980x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="bad", status="INTERNAL"}'
        values: 0+20x30
    alert_rule_test:
      - {alertname: KernelserveInternalErrors, eval_time: 4m}
      - alertname: KernelserveInternalErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad fails 2% of calls with INTERNAL."}

  - name: a few refusals are normal
    interval: 1m
    input_series:
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="OK"}'
        values: 0+960x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="RESOURCE_EXHAUSTED"}'
        values: 0+40x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="bad", status="OK"}'
        values: 0+900x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="bad", status="RESOURCE_EXHAUSTED"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: KernelserveRefusingWork, eval_time: 9m}
      - alertname: KernelserveRefusingWork
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad refuses 10% of calls at a limit."}

  - name: a slow kernel is not a queue
    interval: 1m
    input_series:
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="queue", le="0.5"}'
        values: 0+96x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="queue", le="1"}'
        values: 0+96x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="queue", le="+Inf"}'
        values: 0+100x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="kernel", le="0.5"}'
        values: 0+0x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="kernel", le="1"}'
        values: 0+0x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="good", phase="kernel", le="+Inf"}'
        values: 0+100x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="bad", phase="queue", le="0.5"}'
        values: 0+50x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="bad", phase="queue", le="1"}'
        values: 0+90x30
      - series: 'kernelserve_phase_seconds_bucket{job="kernelserve", instance="bad", phase="queue", le="+Inf"}'
        values: 0+100x30
    alert_rule_test:
      - {alertname: KernelserveLongQueue, eval_time: 9m}
      - alertname: KernelserveLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "One run in twenty waits over 1s on bad."}

  - name: memory fills up
    interval: 1m
    input_series:
      - series: 'kernelserve_device_limit_bytes{job="kernelserve", instance="good"}'
        values: 100x20
      - series: 'kernelserve_device_resident_bytes{job="kernelserve", instance="good"}'
        values: 89x20
      - series: 'kernelserve_device_limit_bytes{job="kernelserve", instance="bad"}'
        values: 100x20
      - series: 'kernelserve_device_resident_bytes{job="kernelserve", instance="bad"}'
        values: 95x20
    alert_rule_test:
      - {alertname: KernelserveDeviceMemoryFull, eval_time: 14m}
      - alertname: KernelserveDeviceMemoryFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "Resident tensors fill 95% of bad."}

  - name: a stray bad token is normal
    interval: 1m
    input_series:
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="OK"}'
        values: 0+600x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="good", status="UNAUTHENTICATED"}'
        values: 0+30x30
      - series: 'kernelserve_requests_total{job="kernelserve", instance="bad", status="UNAUTHENTICATED"}'
        values: 0+120x30
    alert_rule_test:
      - {alertname: KernelserveRejectedCredentials, eval_time: 9m}
      - alertname: KernelserveRejectedCredentials
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "bad turns away 2 calls a second for their tokens."}

  - name: a card stays hot
    interval: 1m
    input_series:
      - series: 'kernelserve_gpu_temperature_celsius{job="kernelserve", instance="good"}'
        values: 90x5 80x10
      - series: 'kernelserve_gpu_temperature_celsius{job="kernelserve", instance="bad"}'
        values: 88x15
    alert_rule_test:
      - {alertname: KernelserveGpuHot, eval_time: 9m}
      - alertname: KernelserveGpuHot
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: kernelserve, instance: bad}
            exp_annotations: {summary: "The card of bad is at 88 °C."}
