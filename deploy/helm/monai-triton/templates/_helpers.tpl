{{- define "monai-triton.name" -}}
{{- (contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name)) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "monai-triton.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "monai-triton.metadata" -}}
name: {{ include "monai-triton.name" . }}
labels:
  {{- include "monai-triton.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Unquoted in a values file, 24.10 is the number 24.1. */}}
{{- define "monai-triton.release" -}}
{{- $release := kindIs "float64" .Values.triton | ternary (printf "%.2f" .Values.triton) (toString .Values.triton) -}}
{{- if not (regexMatch "^[0-9]{2}\\.[0-9]{2}$" $release) }}{{ fail "triton must be a release, as YY.MM" }}{{ end -}}
{{- $release -}}
{{- end -}}

{{/* Triton 24.10 reports ready when a model's process is dead, so the probe calls the model. */}}
{{- define "monai-triton.probe" -}}
exec:
  command: [monai-triton, probe, --model={{ .Values.probe.model }}, --timeout={{ .Values.probe.timeoutSeconds }}]
timeoutSeconds: {{ add .Values.probe.timeoutSeconds 15 }}
{{- end -}}
