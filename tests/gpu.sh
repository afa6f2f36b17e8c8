#!/usr/bin/env bash
# Everything that needs a GPU: the tests on one and two ranks, compute-sanitizer, and the benchmark beside PyTorch.
#   tests/gpu.sh build   builds the programs into build/gpu-programs; it needs nvcc but no GPU
#   tests/gpu.sh         runs them, building first if that folder is missing. Copy the folder to run on a host
#                        that has only CUDA and PyTorch.
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
programs=$PWD/build/gpu-programs

if [ "${1:-}" = build ] || [ ! -d "$programs" ]; then
  install_test_packages
  install_packages libbenchmark-dev
  cmake --preset gpu >/dev/null
  cmake --build build/gpu --parallel "$(nproc)" --target cuda_tests bench_gpu offload
  mkdir -p "$programs"
  cp build/gpu/{tests/cuda/cuda_tests,bench/bench_gpu,examples/offload} "$programs"
  strip "$programs"/{cuda_tests,bench_gpu,offload}
  ldd "$programs/bench_gpu" | awk '/libbenchmark|libgomp/ { print $3 }' | xargs cp -t "$programs"
  [ "${1:-}" != build ] || exit 0
fi
tests/cuda/if_gpu.sh with nvidia-smi -L

python=${TORCH_PYTHON:-python3}
# Where the toolkit lacks NCCL or cuBLAS, PyTorch's packages have them.
wheels=$("$python" -c 'import glob, torch; print(":".join(glob.glob(torch.__path__[0] + "/../nvidia/*/lib")))')
rendezvous=$(mktemp -d)
trap 'rm -rf "$rendezvous"' EXIT
ours=(env "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$programs:$wheels" "SHARDWISE_RENDEZVOUS_DIR=$rendezvous"
  NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_DEBUG=WARN RANK=0 WORLD_SIZE=1)
failed=()
stage() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

# With different host ids, NCCL lets two ranks share a GPU.
two_ranks() {
  local status=0
  timeout 150 "${ours[@]}" WORLD_SIZE=2 RANK=1 NCCL_HOSTID=rank1 "$programs/cuda_tests" &
  timeout 150 "${ours[@]}" WORLD_SIZE=2 NCCL_HOSTID=rank0 "$programs/cuda_tests" || status=1
  wait $! && return $status
}

benchmark() {
  SHARDWISE_BENCH_PEER="LD_LIBRARY_PATH='${LD_LIBRARY_PATH:-}' '$python' bench/peers.py" \
    timeout 130 "${ours[@]}" "$programs/bench_gpu" --benchmark_out="$rendezvous/times.json" >/dev/null &&
    "$python" bench/report.py "$rendezvous/times.json"
}

stage "one rank" timeout 50 "${ours[@]}" "$programs/cuda_tests"
stage "two ranks" two_ranks
stage "the example" timeout 20 "${ours[@]}" "$programs/offload"
for tool in memcheck racecheck; do
  if command -v compute-sanitizer >/dev/null; then
    stage "$tool" timeout 60 "${ours[@]}" compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
      "$programs/cuda_tests" --test-case='*oracle*,*f64*,*fused step*,*along a dimension*'
  else
    echo "== $tool: skipped, as compute-sanitizer is not installed"
  fi
done
stage "the benchmark" benchmark

[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" && exit 1; }
