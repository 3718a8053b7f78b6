#!/usr/bin/env bash
# Starts tritonserver with the flags that its release needs, and any further ones given.
# With --check, only sees that the repository has its weights and an archive for this release.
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

# The pool holds a batch of 16 windows and its scores.
flags=(--model-repository="$repository" --cuda-memory-pool-byte-size=0:268435456)
((${release/./} < 2506)) || flags+=(--http-max-input-size=4294967296)
((${release/./} < 2604)) || flags+=(--allow-client-shm=true)
exec tritonserver "${flags[@]}" "$@"
