#!/bin/sh
# Python with a /dev/shm of its own, for a test worker: several tests check that nothing is left there.
[ "$(id -u)" = 0 ] || as_root=--map-root-user
# shellcheck disable=SC2016
exec unshare --mount ${as_root:+"$as_root"} sh -c 'mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh \
  "$(dirname "$0")/../../.venv/bin/python" -X utf8 "$@"
