{{- if .Values.monitoring.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kernelserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "kernelserve.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ .Values.monitoring.interval }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kernelserve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- /* The operator names the job after the service. */}}
{{- $scope := printf "job=%q, namespace=%q" (include "kernelserve.name" .) .Release.Namespace }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace `job="kernelserve"` $scope | fromYaml }}
{{- /* These labels tell two releases' alerts apart, which absent() would not. */}}
{{- range (first $rules.groups).rules }}
{{- $_ := merge .labels (dict "job" (include "kernelserve.name" $) "namespace" $.Release.Namespace) }}
{{- end }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kernelserve.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  kernelserve.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
