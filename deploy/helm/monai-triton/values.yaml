# The release of NVIDIA's container that the image is built on. It decides the server's flags.
triton: "26.07"

image:
  repository: monai-triton # built from deploy/Dockerfile, and pushed to your registry
  tag: "" # default: the value of `triton`
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A PersistentVolumeClaim that holds the model repository. Default: the one in the image.
repositoryClaim: ""
extraArgs: []

replicas: 1
gpus: 1 # for each pod; 0 with an archive built by `make env CPU=1`
runtimeClassName: "" # such as nvidia, where that is not the nodes' default runtime, as on k3s
# The Deployment's. Default: with GPUs, an old pod stops before a new one starts.
strategy: {}
cudaPoolBytes: 0 # Triton's memory pool on each GPU. Default: sized from the models
# Every scan passes through /dev/shm, which counts against the memory limit.
sharedMemory: 8Gi
resources:
  # The storage is for the unpacked archive.
  requests: { cpu: "2", memory: 8Gi, ephemeral-storage: 12Gi }
  limits: { memory: 24Gi }

probe:
  model: spleen_seg
  timeoutSeconds: 20
  startupSeconds: 600 # the archive is unpacked at each start

# Triton stops its networks and pipelines at once, so a pod waits this long for requests in flight.
# Where scans take minutes, make it as long as the longest.
drainSeconds: 30

service:
  type: ClusterIP # Triton has no authentication

metrics:
  podMonitor: false # for the Prometheus Operator; the prometheus.io annotations are always set

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # A metric of each pod, which prometheus-adapter must provide: see docs/reference/deployment.md.
  metric: triton_queue_seconds
  queueSeconds: 500m

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
nodeSelector: {}
affinity: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
