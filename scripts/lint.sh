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
  install_torch
  find_libtorch
  tidy bench/libtorch.cpp -- "${flags[@]}" "${torch_includes[@]}" || return
  tidy tests/interop/libtorch.cpp -- "${flags[@]:0:2}" "${torch_includes[@]}"
}
# clang-tidy reads the .cu files, and through them the kernels, as the host's side of a CUDA build.
cuda_sources() {
  [ -n "$toolkit" ] || return 0
  local each=(xargs -P "$(nproc)" -I{} clang-tidy-22 --quiet --config-file=.clang-tidy {})
  local flags=(-std=c++20 "-I$PWD/include" -isystem "$toolkit/include" -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS
    -DSHARDWISE_WITH_NCCL -DSHARDWISE_WITH_CHECKPOINT)
  sources 'tests/cuda/*.cpp' | "${each[@]}" -- "${flags[@]}" "$own_code_only" || return
  flags+=(-x cuda --cuda-host-only -nocudainc -nocudalib --cuda-path="$toolkit" -Wno-unknown-cuda-version
    -include scripts/cuda_prelude.hpp)
  local own_unit=(tests/cuda/{norm,shapes}.cu) together=':(glob)tests/cuda/*.cu'
  printf '#include "%s"\n' "${own_unit[@]/#/$PWD/}" >build/lint/norm.cu
  echo '#include <shardwise/c_implementation.hpp>' >>build/lint/norm.cu
  sources "$together" "${own_unit[@]/#/:!}" | sed "s|.*|#include \"$PWD/&\"|" >build/lint/library.cu
  printf '%s\n' build/lint/{library,norm}.cu | "${each[@]}" -- "${flags[@]}" || return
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
  local with_library='.*(_tests\.dir/Unity/|/shardwise_c\.cpp)'
  "${built[@]}" "$with_library" && "${built[@]}" -extra-arg="$own_code_only" "^(?!$with_library)" && cuda_sources ||
    status=$?
  wait $! && return "$status"
}
echo "Running clang-tidy"
if ! all_sources >"$log" 2>&1; then
  grep -A3 'error:' "$log" || cat "$log"
  exit 1
fi
