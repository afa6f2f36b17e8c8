#!/usr/bin/env bash
# mpirun for the project's tests and benchmarks: any user, any number of ranks, this host only.
set -euo pipefail
here=$PWD
source "$(dirname "$0")/setup.sh"
allow_local_mpi
cd "$here"
exec "${MPIRUN:-mpirun}" "$@"
