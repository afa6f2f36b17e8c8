#!/usr/bin/env bash
# Builds the tests of arithmetic another way, and runs them under each instruction set: other_toolchain.sh clang|nvcc|neon
set -euo pipefail
cd "$(dirname "$0")/.."
strict=(-Wall -Wextra -Werror -fopenmp)
sets=("" avx2 baseline)
run=()
case $1 in
  clang) compile=(clang++-22 -O3 -ffast-math "${strict[@]}" -Wno-cpp) ;; # doctest sets off a #warning
  nvcc) compile=(nvcc -x cu -O1 -arch=sm_90) ;;
  neon)
    compile=(aarch64-linux-gnu-g++ -O2 -idirafter /usr/include "${strict[@]}")
    run=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
    sets=(neon baseline)
    ;;
esac
sources=(tests/norm/exactness.cpp tests/support/allocations.cpp)
# These are compiled as one file, since most of their time goes to the library's code, which they then share.
together=(tests/support/main.cpp)
# The other laws have NaN among their inputs, which fast-math does not let a test compute with.
[ "$1" = clang ] || together+=(tests/math/local.cpp tests/train/step.cpp)
command -v "${compile[0]}" >/dev/null || { echo "skipped: ${compile[0]} is not installed" && exit 77; }
mkdir -p build
printf '#include "../%s"\n' "${together[@]}" >"build/together-$1.cpp"
"${compile[@]}" -std=c++20 -Iinclude "${sources[@]}" "build/together-$1.cpp" -o "build/exactness-$1"
for isa in "${sets[@]}"; do
  SHARDWISE_ISA=$isa "${run[@]}" "build/exactness-$1" || [ $? = 77 ]
done
