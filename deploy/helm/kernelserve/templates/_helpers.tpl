{{- define "kernelserve.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "kernelserve.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Ends with the labels, so that more may follow. */}}
{{- define "kernelserve.metadata" -}}
name: {{ include "kernelserve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kernelserve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The secrets in use, by the folder under /etc/kernelserve that each becomes. */}}
{{- define "kernelserve.secrets" -}}
{{- with .Values.tokens.secretName }}
tokens: {{ quote . }}
{{- end }}
{{- with .Values.tls.secretName }}
tls: {{ quote . }}
{{- end }}
{{- with .Values.tls.clientCaSecretName }}
client-ca: {{ quote . }}
{{- end }}
{{- end }}

{{- define "kernelserve.variables" -}}
KERNELSERVE_LISTEN: 0.0.0.0:50051
KERNELSERVE_METRICS_LISTEN: 0.0.0.0:9400
KERNELSERVE_DEVICE: {{ get (dict "cuda" "cuda:0" "rocm" "hip:0" "cpu" "cpu") .Values.backend }}
KERNELSERVE_LOG_FORMAT: {{ .Values.server.logFormat }}
KERNELSERVE_HOST_BYTES: {{ quote .Values.server.hostBytes }}
KERNELSERVE_DRAIN_SECONDS: {{ quote .Values.drainSeconds }}
KERNELSERVE_SHUTDOWN_SECONDS: {{ quote .Values.shutdownSeconds }}
{{- with .Values.server.deviceBytes }}
KERNELSERVE_DEVICE_BYTES: {{ quote . }}
{{- end }}
{{- if .Values.models }}
KERNELSERVE_MODELS: /var/lib/kernelserve/models
{{- end }}
{{- if .Values.insecure }}
KERNELSERVE_INSECURE: "true"
{{- end }}
{{- if .Values.tokens.secretName }}
KERNELSERVE_TOKENS: /etc/kernelserve/tokens/tokens
{{- end }}
{{- if .Values.tls.secretName }}
KERNELSERVE_TLS_CERT: /etc/kernelserve/tls/tls.crt
KERNELSERVE_TLS_KEY: /etc/kernelserve/tls/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecretName }}
KERNELSERVE_TLS_CLIENT_CA: /etc/kernelserve/client-ca/ca.crt
{{- end }}
{{- end }}

{{- define "kernelserve.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if ne .Values.backend "cpu" -}}
{{- $gpu := .Values.gpuResource | default (eq .Values.backend "cuda" | ternary "nvidia.com/gpu" "amd.com/gpu") -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $gpu 1)) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{/* What the schema cannot explain well. These would otherwise show as a crash loop. */}}
{{- define "kernelserve.check" -}}
{{- if not .Values.image.repository -}}
{{- fail "set image.repository to where you pushed the image" -}}
{{- end -}}
{{- if not (or .Values.insecure .Values.tokens.secretName .Values.tls.clientCaSecretName) -}}
{{- fail "callers are not authenticated: set tokens.secretName or tls.clientCaSecretName, or else insecure=true" -}}
{{- end -}}
{{- if and .Values.tls.clientCaSecretName (not .Values.tls.secretName) -}}
{{- fail "tls.clientCaSecretName needs tls.secretName, for the server's own certificate" -}}
{{- end -}}
{{- end }}
