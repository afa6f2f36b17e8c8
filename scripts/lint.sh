#!/usr/bin/env bash
# Checks the format of all code, and runs clang-tidy, ruff, mypy and shellcheck over it.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_test_packages
install_packages clang-format-22 clang-tidy-22 libbenchmark-dev python3-venv shellcheck
if [ ! -x "$cache/lint/bin/mypy" ]; then
  echo "Installing ruff and mypy in $cache/lint"
  python3 -m venv "$cache/lint"
  "$cache/lint/bin/pip" install -q ruff mypy
fi
sources() { git ls-files --cached --others --exclude-standard "$@"; }

sources '*.[ch]' '*.[ch]pp' '*.inl' '*.cu' '*.cuh' | xargs clang-format-22 --dry-run --Werror
sources '*.sh' .ci/run | xargs shellcheck --external-sources --source-path=SCRIPTDIR --exclude=SC1091,SC2016,SC2034,SC2154
scripts/reference.sh
"$cache/lint/bin/ruff" check .
"$cache/lint/bin/ruff" format --check .
"$cache/lint/bin/mypy" bench scripts examples

# Left to itself, clang-tidy would read the standard library of the distribution's older GCC.
standard_library=--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")
# Most of a unit's time goes to the library's headers, so the tests are read together, as they are compiled.
cmake --preset default -B build/lint -DCMAKE_CXX_COMPILER=clang++-22 -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_UNITY=ON \
  -DCMAKE_CXX_FLAGS="$standard_library" >/dev/null
log=build/lint/tidy.log
tidy() { clang-tidy-22 --quiet --config-file=.clang-tidy "$@"; }
# The tests' large units and the C implementation check the library's own code. For the other units it is a system
# header, which clang-tidy then passes over.
own_code_only=--system-header-prefix=shardwise/
unbuilt() {
  local flags=(-std=c++20 "-I$PWD/include" "$own_code_only") source
  for source in tests/compile/misuse*.cpp tests/interop/{shards,layers}.cpp; do tidy "$source" -- "${flags[@]}" || return; done
  read -ra mpi <<<"$(mpicxx --showme:compile | sed 's/-I/-isystem /g')"
  tidy tests/packaging/consumer/main.cpp -- -fopenmp "${flags[@]}" "${mpi[@]}" || return
  tidy tests/packaging/c_consumer/main.c -- -std=c11 "-I$PWD/include" || return
  tidy tests/packaging/c_consumer/old_standard.cpp -- -std=c++17 "-I$PWD/include" || return
  # shellcheck disable=SC2119
  install_torch
  find_libtorch
  tidy bench/libtorch.cpp -- "${flags[@]}" "${torch_includes[@]}" || return
  tidy tests/interop/libtorch.cpp -- "${flags[@]:0:2}" "${torch_includes[@]}"
}
# together NAME FILE... writes a unit that includes those files, and prints its path.
together() {
  printf '#include "../../%s"  // NOLINT(bugprone-suspicious-include)\n' "${@:2}" >"build/lint/$1"
  echo "build/lint/$1"
}
# clang-tidy reads the .cu files, and through them the kernels, as the host's side of a CUDA build.
cuda_sources() {
  [ -n "$toolkit" ] || return 0
  local each=(xargs -P "$(nproc)" -I{} clang-tidy-22 --quiet --config-file=.clang-tidy {})
  local flags=(-std=c++20 "-I$PWD/include" -isystem "$toolkit/include" -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS
    -DSHARDWISE_WITH_NCCL -DSHARDWISE_WITH_CHECKPOINT)
  local emulator=(tests/cuda/emulator/{.,ptx}/*.cpp) on_emulator=(tests/cuda/{host_code,nccl_rules,on_emulator,report_faults}.cpp)
  { together emulator.cpp "${emulator[@]}" && together on_emulator.cpp "${on_emulator[@]}" &&
    sources 'tests/cuda/*.cpp' "${emulator[@]/#/:!}" "${on_emulator[@]/#/:!}"; } |
    "${each[@]}" -- "${flags[@]}" "$own_code_only" || return
  flags+=(-x cuda --cuda-host-only -nocudainc -nocudalib --cuda-path="$toolkit" -Wno-unknown-cuda-version
    -include scripts/cuda_prelude.hpp)
  local norm=(tests/cuda/{norm,shapes}.cu) others
  mapfile -t others < <(sources ':(glob)tests/cuda/*.cu' "${norm[@]/#/:!}")
  { together library.cu "${others[@]}" && together norm.cu "${norm[@]}" include/shardwise/c_implementation.hpp; } |
    "${each[@]}" -- "${flags[@]}" || return
  sources '*.cu' ':(glob,exclude)tests/cuda/*.cu' | "${each[@]}" -- "${flags[@]}" "$own_code_only"
}
toolkit=
if nvcc=$(command -v nvcc); then
  toolkit=$(dirname "$(realpath "$nvcc")")/..
else
  echo "Skipped: clang-tidy cannot read the CUDA sources, as nvcc was not found"
fi
all_sources() {
  local status=0
  unbuilt & # It uses one core, so the rest runs beside it.
  local built=(run-clang-tidy-22 -p build/lint -quiet -config-file .clang-tidy -j "$(nproc)")
  local repeated='.*/exactness_fast_math\.dir/'
  local with_library='.*(_tests\.dir/Unity/|/shardwise_c\.cpp)'
  "${built[@]}" "$with_library" && "${built[@]}" -extra-arg="$own_code_only" "^(?!$with_library|$repeated)" && cuda_sources ||
    status=$?
  wait $! && return "$status"
}
echo "Running clang-tidy"
if ! all_sources >"$log" 2>&1; then
  grep -A3 'error:' "$log" || cat "$log"
  exit 1
fi
