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
"$cache/lint/bin/ruff" check .
"$cache/lint/bin/ruff" format --check .
"$cache/lint/bin/mypy" bench scripts examples

# Left to itself, clang-tidy would read the standard library of the distribution's older GCC.
standard_library=--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")
# Some checks read only a unit's main file, so each source is its own unit. clang-tidy defines __clang_analyzer__,
# and the precompiled headers must match. Their macros are checked through the sources that are not given them.
cmake --preset default -B build/lint -DCMAKE_CXX_COMPILER=clang++-22 -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_UNITY=OFF \
  -DCMAKE_CXX_FLAGS="$standard_library -D__clang_analyzer__" >/dev/null
ninja -C build/lint -t targets all | sed -n 's/[.]pch: .*/.pch/p' | xargs -r ninja -C build/lint --quiet
log=build/lint/tidy.log
tidy() { clang-tidy-22 --quiet --config-file=.clang-tidy "$@"; }
unbuilt() {
  local flags=(-std=c++20 "-I$PWD/include") source
  for source in tests/compile/misuse*.cpp tests/interop/{shards,layers}.cpp; do tidy "$source" -- "${flags[@]}" || return; done
  read -ra mpi <<<"$(mpicxx --showme:compile | sed 's/-I/-isystem /g')"
  tidy tests/packaging/consumer/main.cpp -- -fopenmp "${flags[@]}" "${mpi[@]}" || return
  install_torch
  find_libtorch
  for source in tests/interop/libtorch.cpp bench/libtorch.cpp; do tidy "$source" -- "${flags[@]}" "${torch_includes[@]}" || return; done
}
# clang-tidy reads the .cu files, and through them the kernels, as the host's side of a CUDA build.
cuda_sources() {
  [ -n "$toolkit" ] || return 0
  local each=(xargs -P "$(nproc)" -I{} clang-tidy-22 --quiet --config-file=.clang-tidy {})
  local flags=(-std=c++20 "-I$PWD/include" -isystem "$toolkit/include" -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS)
  sources 'tests/cuda/*.cpp' | "${each[@]}" -- "${flags[@]}" || return
  flags+=(-x cuda --cuda-host-only -nocudainc -nocudalib --cuda-path="$toolkit" -Wno-unknown-cuda-version
    -include scripts/cuda_prelude.hpp)
  sources '*.cu' | "${each[@]}" -- "${flags[@]}"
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
  run-clang-tidy-22 -p build/lint -quiet -config-file .clang-tidy -j "$(nproc)" '^(?!.*cmake_pch)' && cuda_sources || status=$?
  wait $! && return "$status"
}
echo "Running clang-tidy"
if ! all_sources >"$log" 2>&1; then
  grep -A3 'error:' "$log" || cat "$log"
  exit 1
fi
