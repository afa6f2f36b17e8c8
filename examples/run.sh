#!/usr/bin/env bash
# Builds and runs the demo. It installs a compiler, CMake and cxxopts if they are missing.
# Arguments go to the trainer: try --text FILE.
set -euo pipefail
here=$PWD
source "$(dirname "$0")/../scripts/setup.sh"
command -v "${CXX:-c++}" >/dev/null || install_packages g++
command -v cmake >/dev/null || install_packages cmake
command -v make >/dev/null || install_packages make
# Only the trainer needs cxxopts, so a user who may not install packages still sees the rest.
"${CXX:-c++}" -E -x c++ - <<<'#include <cxxopts.hpp>' >/dev/null 2>&1 || install_packages libcxxopts-dev || true

echo "Building in build/demo"
cmake -S . -B build/demo -DBUILD_TESTING=OFF -DSHARDWISE_EXAMPLES=ON >/dev/null
targets=(quickstart same_norm)
grep -q existing_trainer build/demo/compile_commands.json && targets+=(existing_trainer)
cmake --build build/demo --parallel "$(nproc)" --target "${targets[@]}" | grep 'Built target'
programs=$PWD/build/demo/examples
cd "$here"

printf '\n== Quickstart\n'
"$programs/quickstart"
printf '\n== One gradient on 1 to 4 ranks\n'
"$programs/same_norm"
printf '\n== An existing trainer, made data-parallel\n'
if [[ ${targets[*]} != *existing_trainer* ]]; then
  echo "Skipped: its flags need cxxopts 3 (on Debian, libcxxopts-dev)."
  exit 0
fi
"$programs/existing_trainer" "$@"
printf '\n== The same run on 1 to 4 ranks\n'
for ranks in 1 2 3 4; do
  printf 'ranks %d, ' "$ranks"
  "$programs/existing_trainer" "$@" --ranks "$ranks" | tail -n 1
done

printf '\n== One poisoned batch at step 50\n'
last_loss() {
  printf '%-36s' "$1:"
  "$programs/existing_trainer" --steps 200 "${@:2}" | grep '^step' | tail -n 1
}
last_loss "no poison, no clip" --clip none
for clip in none fixed zclip adagc; do last_loss "--poison 50 --clip $clip" --poison 50 --clip "$clip"; done

printf '\n== Stop on 4 ranks, and resume on 3\n'
if ! grep -q WITH_CHECKPOINT "$programs/../compile_commands.json"; then
  echo "Skipped: checkpoints need nlohmann/json and xxHash (on Debian, nlohmann-json3-dev and libxxhash-dev)."
  exit 0
fi
saved=$(mktemp -d)
trap 'rm -r "$saved"' EXIT
train() {
  printf '%-36s' "$1:"
  "$programs/existing_trainer" "${@:2}" | tail -n 1
}
train "steps 1 to 100 on 4 ranks" --ranks 4 --steps 100 --save "$saved/stopped"
train "steps 101 to 200 on 3 ranks" --ranks 3 --steps 200 --resume "$saved/stopped" --save "$saved/resumed"
train "steps 1 to 200 on 1 rank" --ranks 1 --steps 200 --save "$saved/whole"
cmp "$saved/resumed/model.safetensors" "$saved/whole/model.safetensors"
echo "The last two checkpoints are the same, byte for byte."
