#!/usr/bin/env bash
# Builds the tests of arithmetic another way, and runs them under each instruction set: other_toolchain.sh clang|neon
set -euo pipefail
cd "$(dirname "$0")/.."
if [ "$1" = neon ]; then
  compile=(aarch64-linux-gnu-g++ -O2 -idirafter /usr/include)
  run=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
  sets=(neon baseline)
else
  compile=(clang++-19 -O3 -ffast-math)
  run=()
  sets=("" avx2 baseline)
fi
command -v "${compile[0]}" >/dev/null || { echo "skipped: ${compile[0]} is not installed" && exit 77; }
mkdir -p build
"${compile[@]}" -std=c++20 -Wall -Wextra -Werror -fopenmp -Iinclude tests/*/exactness.cpp tests/support/*.cpp -o "build/exactness-$1"
for isa in "${sets[@]}"; do
  SHARDWISE_ISA=$isa "${run[@]}" "build/exactness-$1" || [ $? = 77 ]
done
