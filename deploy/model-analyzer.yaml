# From the checkout's root, where tritonserver and perf_analyzer are on PATH:
#
#   model-analyzer profile --config-file deploy/model-analyzer.yaml --model-repository "$PWD/models"
#
# Without a GPU, add --cpu-only-composing-models segmentation_3d.
output_model_repository_path: build/model_analyzer_repository
override_output_model_repository: true
checkpoint_directory: build/model_analyzer_checkpoints
export_path: build/model_analyzer
triton_launch_mode: local
# From 26.04 on, shared memory needs this flag; older servers refuse it.
# triton_server_flags: { allow-client-shm: true }
client_max_retries: 600 # seconds: the archive is unpacked at each start

profile_models: [spleen_seg]
bls_composing_models: [segmentation_3d]

# Only instances and concurrency are searched. The batch size is set for both models at once, and
# the network must keep room for its windows; leave spleen_seg's at 1 when you copy a result.
run_config_search_mode: quick
run_config_search_min_model_batch_size: 32
run_config_search_max_model_batch_size: 32
run_config_search_max_instance_count: 2
run_config_search_max_concurrency: 4

perf_analyzer_timeout: 1800
perf_analyzer_flags:
  # Zeros cost one window, whatever the size. A folder that holds a scan's raw INPUT0 and AFFINE
  # gives true figures: see docs/reference/performance.md.
  input-data: zero
  shape: ["INPUT0:512,512,114"]
  shared-memory: system
  output-shared-memory-size: 29884416
  measurement-request-count: 8
  stability-percentage: 25
