# docs/deployment.md explains the choices. values.schema.json refuses unknown keys.

# cuda, rocm or cpu. It picks the image's tag, the device, and the GPU to ask for.
backend: cuda
# In place of nvidia.com/gpu or amd.com/gpu, as for a MIG slice: nvidia.com/mig-3g.40gb.
gpuResource: ""

image:
  repository: ""  # Required: where you pushed the image.
  tag: ""  # By default VERSION-BACKEND, as in 0.1.0-cuda.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Ignored while autoscaling.
replicas: 2

# Callers must be authenticated by tokens or by client certificates, unless this is set.
insecure: false
tokens:
  secretName: ""  # A secret whose key `tokens` has NAME TOKEN lines.
tls:
  secretName: ""  # A secret with tls.crt and tls.key.
  clientCaSecretName: ""  # A secret with ca.crt. Callers must show a certificate that it signed.

# The source of a volume that holds model folders, all of which are served. For example:
#   models: {persistentVolumeClaim: {claimName: models}}
models: {}

server:
  hostBytes: 1GiB
  deviceBytes: ""  # By default, a share of what is free.
  logFormat: json
  # Files on one of `volumes`.
  preload: []
  # More flags of `kernelserve serve`. They win over the settings above.
  extraArgs: []
  extraEnv: []

# How long a new pod may take to become ready, loading its models and tensors included.
startupSeconds: 600
# How long an ending pod goes on accepting calls, while clients learn that it has left.
drainSeconds: 10
# How long accepted calls then have to finish.
shutdownSeconds: 20

# The GPU is added to these. There is no CPU limit, since throttling stalls the network's threads.
resources:
  requests: {cpu: "4", memory: 8Gi}
  limits: {memory: 8Gi}

# A cluster seldom has a spare card, so by default an old pod goes before a new one starts.
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs Prometheus and an adapter, with the rule in deploy/helm/prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean time that runs wait for a stream.
  targetQueueMilliseconds: 50
  # Long, because a replica that goes takes its resident tensors with it.
  scaleDownAfterSeconds: 900

monitoring:
  # A ServiceMonitor and a PrometheusRule, which need the Prometheus Operator.
  enabled: false
  interval: 15s
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false

volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
runtimeClassName: ""
# For rocm, the group that owns /dev/kfd on the nodes.
supplementalGroups: []
