{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "monai-triton.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "monai-triton.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - { port: metrics, interval: 15s }
{{- end }}
