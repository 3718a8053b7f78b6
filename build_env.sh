#!/usr/bin/env bash
# Builds models/spleen_seg/monai.tar.gz, the Python environment that NVIDIA's server unpacks.
#
#   ./build_env.sh [--triton YY.MM] [--cpu]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

make --silent --no-print-directory -C "$root" install
exec "$root/.venv/bin/monai-triton-server" pack --repository "$root/models" "$@"
