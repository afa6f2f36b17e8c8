#!/usr/bin/env bash
# Times the library beside PyTorch, OpenBLAS and bare loops, and prints the tables: bench/run.sh [MODE]
#   (none)   everything; it prints the headline rows, redraws docs/speed.png and rewrites docs/performance.csv
#   quick    the main rows, in a few minutes
#   kernels  what each CUDA kernel executes, as the emulator counts it; it needs nvcc, but no GPU and no PyTorch
#   PATTERN  the groups whose names match, such as 'step/' or 'norm/gpt2'
# CXX picks the compiler, and SHARDWISE_ISA the instruction set.
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
install_test_packages
install_packages libbenchmark-dev

if [ "${1:-}" = kernels ]; then
  cmake --preset gpu >/dev/null
  if ! build_targets build/gpu kernel_counts >&2; then
    echo "The counts could not be built. They need nvcc and NCCL." >&2
    exit 1
  fi
  exec build/gpu/bench/kernel_counts
fi
install_torch transformers matplotlib

outputs=()
case ${1:-all} in
  all) filter=. outputs=(--chart docs/speed.png --csv docs/performance.csv) ;;
  quick) filter='norm/(gpt2|adapters|small) [a-z0-9]+ \((list|shards over gloo)\)|step/|redistribute/|math/pointwise' && export SHARDWISE_BENCH_ROUNDS=3 ;;
  *) filter=$1 ;;
esac
build=build/bench${CXX:+-$(basename "$CXX")}
results=$build/results
rm -rf "$results" && mkdir -p "$results" build/bench
echo "Building in $build" >&2
cmake --preset bench -B "$build" >/dev/null
build_targets "$build" bench >&2

if [[ "norm/distilgpt2 f32 (list) " =~ $filter ]]; then
  [ -e build/bench/distilgpt2.json ] || "$torch_python" bench/real_gradients.py build/bench
  cp build/bench/distilgpt2.json "$results"
fi

# Idle threads would spin on the cores that the next timing needs.
export OPENBLAS_THREAD_TIMEOUT=4 KMP_BLOCKTIME=5 GLOO_SOCKET_IFNAME=lo
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
# Google Benchmark shows progress on its standard output, and only rank 0 writes a file.
ours=(bash -c 'exec "$0" --benchmark_filter="$1" --benchmark_out="$2.${OMPI_COMM_WORLD_RANK:-0}" --benchmark_out_format=json' "$build/bench/bench" "$filter")
progress() { sed -un 's|^\([a-z]*/.*\)/iterations.*|  \1|p' >&2; }

for backend in solo threads gloo mpi; do
  case $backend in
    solo) launcher=() ;;
    threads) launcher=(env OPENBLAS_NUM_THREADS=1) ;;
    *) launcher=(env OPENBLAS_NUM_THREADS=1 scripts/mpirun.sh -n 2) ;;
  esac
  echo "Back end: $backend" >&2
  SHARDWISE_BENCH_BACKEND=$backend SHARDWISE_BENCH_PEER="'$torch_python' -W ignore bench/peers.py --store $results/$backend.store" \
    "${launcher[@]}" "${ours[@]}" "$results/$backend" | progress
  [ ! -s "$results/$backend.0" ] || mv "$results/$backend.0" "$results/$backend.json"
done

rm -rf build/bench/checkpoints build/bench/peer_checkpoints

if [[ "adapter/vit" =~ $filter ]]; then
  echo "libtorch" >&2
  compile_with_torch -O2 -fopenmp bench/libtorch.cpp bench/harness.cpp -o "$build/bench_libtorch" -lbenchmark
  "$build/bench_libtorch" --benchmark_out="$results/libtorch.json" | progress
fi

"$torch_python" bench/report.py --csv "$results/all.csv" "${outputs[@]}" "$results"/*.json | tee "$results/tables.md"
