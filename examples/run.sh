#!/usr/bin/env bash
# Builds and runs the demo. It needs only a compiler and CMake. Arguments go to the trainer: try --text FILE.
set -euo pipefail
here=$PWD
source "$(dirname "$0")/../scripts/setup.sh"
command -v "${CXX:-c++}" >/dev/null || install_packages g++
command -v cmake >/dev/null || install_packages cmake
command -v make >/dev/null || install_packages make

echo "Building in build/demo"
cmake -S . -B build/demo -DBUILD_TESTING=OFF -DSHARDWISE_EXAMPLES=ON >/dev/null
cmake --build build/demo --parallel "$(nproc)" --target quickstart same_norm existing_trainer | grep 'Built target'
programs=$PWD/build/demo/examples
cd "$here"

printf '\n== Quickstart\n'
"$programs/quickstart"
printf '\n== One gradient on 1 to 4 ranks\n'
"$programs/same_norm"
printf '\n== An existing trainer, made data-parallel\n'
"$programs/existing_trainer" "$@"
printf '\n== The same run on 1 to 4 ranks\n'
for ranks in 1 2 3 4; do
  printf 'ranks %d, ' "$ranks"
  "$programs/existing_trainer" "$@" --ranks "$ranks" | tail -n 1
done
