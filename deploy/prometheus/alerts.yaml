# docs/operations.md says what to do about each. Every selector names the job in the same words,
# which the Helm chart replaces with its release's.
groups:
  - name: kernelserve
    rules:
      - alert: KernelserveNoReadyReplica
        expr: absent(kernelserve_ready{job="kernelserve"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica accepts calls.

      - alert: KernelserveReplicaDown
        expr: up{job="kernelserve"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: KernelserveReplicaNotReady
        expr: kernelserve_ready{job="kernelserve"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs, but accepts no calls."

      - alert: KernelserveWorkerRestarted
        expr: increase(kernelserve_restarts_total{job="kernelserve"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost a worker, and its resident tensors."

      # By start time, which also sees the restarts of a whole container.
      - alert: KernelserveRestartLoop
        expr: changes(kernelserve_start_time_seconds{job="kernelserve"}[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes."

      - alert: KernelserveInternalErrors
        expr: |
          sum without (rpc, op, status) (rate(kernelserve_requests_total{job="kernelserve", status="INTERNAL"}[5m]))
            / sum without (rpc, op, status) (rate(kernelserve_requests_total{job="kernelserve"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of calls with INTERNAL."

      - alert: KernelserveRefusingWork
        expr: |
          sum without (rpc, op, status) (rate(kernelserve_requests_total{job="kernelserve", status="RESOURCE_EXHAUSTED"}[5m]))
            / sum without (rpc, op, status) (rate(kernelserve_requests_total{job="kernelserve"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of calls at a limit."

      - alert: KernelserveLongQueue
        expr: |
          histogram_quantile(0.95,
            sum without (op, phase) (rate(kernelserve_phase_seconds_bucket{job="kernelserve", phase="queue"}[5m])))
            > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One run in twenty waits over {{ $value | humanizeDuration }} on {{ $labels.instance }}."

      - alert: KernelserveDeviceMemoryFull
        expr: |
          kernelserve_device_resident_bytes{job="kernelserve"}
            / kernelserve_device_limit_bytes{job="kernelserve"}
            > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Resident tensors fill {{ $value | humanizePercentage }} of {{ $labels.instance }}."

      - alert: KernelserveRejectedCredentials
        expr: |
          sum without (rpc, op, status) (rate(kernelserve_requests_total{job="kernelserve", status="UNAUTHENTICATED"}[5m]))
            > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanize }} calls a second for their tokens."

      - alert: KernelserveGpuHot
        expr: kernelserve_gpu_temperature_celsius{job="kernelserve"} > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The card of {{ $labels.instance }} is at {{ $value }} °C."
