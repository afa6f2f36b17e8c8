#!/usr/bin/env bash
# Everything that needs a GPU: the tests on 1 to 4 ranks, the benchmark beside PyTorch, and compute-sanitizer.
#   tests/gpu.sh build     builds the programs into build/gpu-programs; it needs nvcc but no GPU. They run on sm_90
#                          and later; for an earlier GPU, set CUDAARCHS, for example to 80.
#   tests/gpu.sh           runs every stage, building first if the programs are missing or stale. Copy the tree with
#                          that folder to run on a host that has only CUDA and PyTorch.
#   tests/gpu.sh STAGE...  runs some of: 1-rank 2-ranks example benchmark 3-ranks 4-ranks memcheck racecheck
# The stages have SHARDWISE_GPU_SECONDS between them, 570 by default. One that runs out of time fails.
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
programs=$PWD/build/gpu-programs
all_stages=(1-rank 2-ranks example benchmark 3-ranks 4-ranks memcheck racecheck)
# The sanitizer is slow, so it runs only these tests, on one rank.
sanitized_tests=('*oracle*' '*f64*' '*fused step*' '*along a dimension*' '*captured clip*' '*asynchronous step has*'
  '*no communicator*' '*pointwise math writes*' '*sums are right*' '*sums of floats*'
  '*data-parallel step has*')
exit_skipped=77

stop() { echo "$*" >&2 && exit 1; }

hash_of_sources() {
  find include tests bench examples cmake CMakeLists.txt CMakePresets.json -type f \
    \( -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' -o -name '*.inl' -o -name '*.cmake' -o -name 'CMake*' \) \
    -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum
}

if [ "$*" = build ]; then
  # The hash is taken first and stored last, so neither an edit during the build nor a failure passes for fresh.
  hash=$(hash_of_sources)
  install_test_packages
  install_packages libbenchmark-dev
  cmake --preset gpu -DSHARDWISE_EVERY_CUDA_BUILD=ON "-DCMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-90}" >/dev/null
  build_targets build/gpu cuda_tests bench_gpu offload
  rm -rf "$programs" && mkdir -p "$programs"
  cp build/gpu/{tests/cuda/cuda_tests,bench/bench_gpu,examples/offload} "$programs"
  # The GPU's host may have an older C++ runtime.
  ldd "$programs"/{cuda_tests,bench_gpu,offload} |
    awk '/libbenchmark|libgomp|libstdc|libgcc_s/ && !seen[$1]++ { print $3 }' | xargs -r cp -t "$programs"
  strip "$programs"/*
  echo "$hash" >"$programs/sources.sha256"
  exit 0
fi

[ $# -gt 0 ] || set -- "${all_stages[@]}"
for name in "$@"; do
  [[ " ${all_stages[*]} " = *" $name "* ]] || stop "There is no stage \"$name\". The stages are: ${all_stages[*]}"
done
gpu_list=$(tests/cuda/if_gpu.sh with nvidia-smi -L) || { echo "$gpu_list" && exit $exit_skipped; }
echo "$gpu_list"
gpus=$(grep -c '^GPU' <<<"$gpu_list" || true)
[ -z "${CUDA_VISIBLE_DEVICES:-}" ] || gpus=$(awk -F, '{ print NF }' <<<"$CUDA_VISIBLE_DEVICES")

if [ "$(cat "$programs/sources.sha256" 2>/dev/null)" != "$(hash_of_sources)" ]; then
  echo "The programs in build/gpu-programs are missing, or were built from other sources."
  advice="Run tests/gpu.sh build on a host that has nvcc, and copy build/gpu-programs here."
  { command -v nvcc && command -v cmake; } >/dev/null || stop "This host lacks nvcc or CMake. $advice"
  tests/gpu.sh build || stop "They could not be built here. $advice"
fi

deadline=$((SECONDS + ${SHARDWISE_GPU_SECONDS:-570}))
python=${TORCH_PYTHON:-python3}
# Where the toolkit lacks NCCL or cuBLAS, PyTorch's packages have them.
wheels=$("$python" -c 'import glob, torch; print(":".join(glob.glob(torch.__path__[0] + "/../nvidia/*/lib")))') ||
  stop "$python has no PyTorch. Set TORCH_PYTHON to a Python that has."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
log=$scratch/log
ours=(env "LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$programs${wheels:+:$wheels}"
  "SHARDWISE_RENDEZVOUS_DIR=$scratch" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_DEBUG=WARN
  RANK=0 LOCAL_RANK=0 WORLD_SIZE=1)

# Runs a command in our environment for at most $1 seconds, or for the time that is left if that is less.
run_for() {
  local seconds=$((deadline - SECONDS < $1 ? deadline - SECONDS : $1)) status=0
  [ $seconds -gt 0 ] || { echo "No time is left. Run this stage by itself." && return 1; }
  timeout --kill-after=5 $seconds "${ours[@]}" "${@:2}" || status=$?
  [ $status != 124 ] || echo "It was stopped after $seconds seconds."
  return $status
}

bodies_ran() { grep -q '^Test bodies: [1-9]' "$log"; }
require_bodies() { bodies_ran || { echo "No test body ran." && return 1; }; }

tests_on() {
  local ranks=$1 rank status=0 processes=() variables
  for ((rank = 0; rank < ranks; rank++)); do
    variables=("WORLD_SIZE=$ranks" "RANK=$rank" "LOCAL_RANK=$rank")
    # With different host ids, NCCL lets ranks share a GPU.
    [ "$ranks" -le "$gpus" ] || variables+=("NCCL_HOSTID=rank$rank")
    run_for 120 "${variables[@]}" "$programs/cuda_tests" >"$log.$rank" 2>&1 &
    processes+=($!)
  done
  for rank in "${!processes[@]}"; do
    if wait "${processes[rank]}"; then
      [ "$rank" != 0 ] || cat "$log.0"
    else
      status=1
      echo "Rank $rank failed:" && cat "$log.$rank"
    fi
  done
  mv "$log.0" "$log"
  [ $status = 0 ] && require_bodies
}

benchmark() {
  run_for 200 "SHARDWISE_BENCH_PEER=LD_LIBRARY_PATH='${LD_LIBRARY_PATH:-}' '$python' bench/peers.py" \
    "$programs/bench_gpu" --benchmark_out="$scratch/times.json" >"$log" || { tail -n 1 "$log" && return 1; }
  "$python" bench/report.py "$scratch/times.json"
}

# Takes the sanitizer's exit status, and reads its output.
sanitizer_did_not_attach() {
  local refusals='Device not supported|No attachable process|Unable to find injection library'
  refusals+='|debugging features are disabled|Failed to initialize .*debugger'
  grep -qE "^=+ .*($refusals)" "$log" && return
  # The tests made CUDA calls, and it saw none of them.
  grep -q 'before first instrumented API call' "$log" && bodies_ran && return
  # It reported success without starting the program.
  [ "$1" = 0 ] && ! grep -q '\[doctest\]' "$log"
}

sanitize() {
  local status=0
  command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not installed." && return $exit_skipped; }
  run_for 90 compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no "$programs/cuda_tests" \
    "--test-case=$(IFS=, && echo "${sanitized_tests[*]}")" >"$log" 2>&1 || status=$?
  cat "$log"
  if sanitizer_did_not_attach $status; then
    echo "compute-sanitizer cannot attach on this host."
    return $exit_skipped
  fi
  [ $status = 0 ] && require_bodies
}

run_stage() {
  case $1 in
    *-rank*) tests_on "${1%%-*}" ;;
    example) run_for 30 "$programs/offload" ;;
    benchmark) benchmark ;;
    *check) sanitize "$1" ;;
  esac
}

summary=()
failed=0
for name in "$@"; do
  echo "== $name"
  start=$SECONDS status=0
  run_stage "$name" || status=$?
  case $status in
    0) result=passed ;;
    "$exit_skipped") result=skipped ;;
    *) result=failed failed=1 ;;
  esac
  summary+=("$name: $result in $((SECONDS - start)) s")
done
printf '%s\n' "== Summary" "${summary[@]}"
exit $failed
