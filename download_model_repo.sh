#!/usr/bin/env bash
# Writes the models spleen_seg and segmentation_3d, with their weights.
#
#   ./download_model_repo.sh [--weights SOURCE] [--tutorial] [--repository DIR]
#
#   --weights     a bundle's folder or zip, a model.pt, or "demo". Default: the published weights.
#   --tutorial    the original tutorial's pair of models, in models_tutorial/ by default.
#   --repository  where to write. Default: models/ beside this script.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

repository=$root/models
for argument in "$@"; do
  case $argument in
    -h | --help) sed -n '2,8s/^# \{0,1\}//p' "${BASH_SOURCE[0]}" && exit ;;
    --tutorial) repository=$root/models_tutorial ;;
  esac
done

make --silent --no-print-directory -C "$root" install
# A --repository among the arguments comes later, and so wins.
exec "$root/.venv/bin/monai-triton-server" download --repository "$repository" "$@"
