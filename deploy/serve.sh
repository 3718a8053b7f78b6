#!/usr/bin/env bash
# Starts tritonserver with the flags that its release needs, and any further ones given.
# With --check, only sees that the repository has its weights and an archive for this release.
#
#   CUDA_POOL_BYTES  Triton's memory pool on each GPU that a model uses. Default: sized from the models.
#   CLIENT_SHM       false where no client can share memory with the server. Default: true.
set -euo pipefail
release=${TRITON_RELEASE:?set it to YY.MM}
repository=${MODEL_REPOSITORY:-/models}

fail() { echo "error: $1" >&2 && exit 1; }

if [ "${1:-}" = --check ]; then
  compgen -G "$repository/*/*/export.json" >/dev/null || fail "no weights: run ./download_model_repo.sh"
  archives=("$repository"/*/monai.tar.gz)
  stamp=$(tar -xzOf "${archives[0]}" --occurrence bin/monai-triton.json 2>/dev/null || true)
  [[ $stamp == *"\"$release\""* ]] || fail "no archive for Triton $release: run make env TRITON=$release"
  exit
fi

# Triton changes its working directory while it unpacks an archive, so the path must be absolute.
[[ $repository == /* ]] || repository=$PWD/$repository
flags=(--model-repository="$repository")
if gpus=$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null); then
  asked=(--repository "$repository" --gpus "$(wc -l <<<"$gpus")" ${CUDA_POOL_BYTES:+--size "$CUDA_POOL_BYTES"})
  # With these, models may come that the repository does not show now.
  [[ $* != *--model-@(control-mode|repository|store)* ]] || asked+=(--every-gpu)
  pools=$(monai-triton-server cuda-pool "${asked[@]}")
  mapfile -t -O 1 flags <<<"$pools"
fi
((${release/./} < 2506)) || flags+=(--http-max-input-size=4294967296)
((${release/./} < 2604)) || flags+=(--allow-client-shm="${CLIENT_SHM:-true}")

# Without its pools, Triton says that it is ready, and crashes at the first scan.
stop_without_pools() {
  grep -qF "Failed to finalize CUDA memory manager" || return 0
  echo "error: a GPU that the models use has no room for Triton's memory pool. See nvidia-smi." >&2
  # Again and again: as a container's first process, it ignores the signal until it has started.
  exec &>/dev/null
  while kill $$; do sleep 1; done
}

program=$(command -v tritonserver) || fail "there is no tritonserver on PATH"
program=$(monai-triton-server triton-program "$program")
exec "$program" "${flags[@]}" "$@" 2> >(trap '' INT TERM && exec tee -p >(stop_without_pools) >&2)
