apiVersion: v2
name: monai-triton
description: MONAI models on NVIDIA's Triton Inference Server
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.23.0-0"
