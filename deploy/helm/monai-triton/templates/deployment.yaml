{{- $release := include "monai-triton.release" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "monai-triton.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if .Values.strategy }}
  strategy: {{ toJson .Values.strategy }}
  {{- else if gt (int .Values.gpus) 0 }}
  # An old pod goes first: a new one that waited for a spare GPU might wait for ever.
  strategy: { type: RollingUpdate, rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } }
  {{- end }}
  selector:
    matchLabels:
      {{- include "monai-triton.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "monai-triton.selector" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 40 }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: triton
          image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default $release)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve-models
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: HOME, value: /tmp } # CuPy keeps its compiled kernels there
            - { name: TRITON_RELEASE, value: {{ quote $release }} }
            - { name: CLIENT_SHM, value: "false" } # no client sees a pod's /dev/shm
            {{- with .Values.cudaPoolBytes }}
            - { name: CUDA_POOL_BYTES, value: {{ int64 . | quote }} }
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          {{- $gpus := gt (int .Values.gpus) 0 | ternary (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) dict }}
          resources: {{ merge $gpus .Values.resources | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe:
            {{- include "monai-triton.probe" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: {{ div .Values.probe.startupSeconds 10 }}
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
          livenessProbe:
            {{- include "monai-triton.probe" . | nindent 12 }}
            periodSeconds: 15
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote .Values.drainSeconds }}]
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.repositoryClaim }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ .Values.sharedMemory }} }
        - name: tmp # where Triton unpacks the archive
          emptyDir: {}
        {{- with .Values.repositoryClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ quote . }} }
        {{- end }}
