#!/usr/bin/env bash
# Runs clang-tidy over all C, C++ and CUDA sources. scripts/lint.sh calls it.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_test_packages
install_packages clang-tidy-22 libbenchmark-dev

# Left to itself, clang-tidy would read the standard library of the distribution's older GCC.
standard_library=--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")
# Most of a unit's time goes to the library's headers, so the tests are read together, as they are compiled.
cmake --preset default -B build/lint -DCMAKE_CXX_COMPILER=clang++-22 -DSHARDWISE_BENCHMARKS=ON -DSHARDWISE_UNITY=ON \
  -DCMAKE_CXX_FLAGS="$standard_library" >/dev/null
host=(-std=c++23 "$standard_library" -fopenmp "-I$PWD/include")
each=(xargs -P "$(nproc)" -I{} clang-tidy-22 --quiet --config-file=.clang-tidy {} --)

# together NAME FILE... writes a unit that includes those files, and prints its path.
together() {
  printf '#include "../../%s"  // NOLINT(bugprone-suspicious-include)\n' "${@:2}" >"build/lint/$1"
  echo "build/lint/$1"
}

# precompile NAME FLAG... precompiles the headers that its input lists, and sets $precompiled to the flags that load
# them. They are system headers, which clang-tidy passes over, so the bodies of their functions are left out. Units may
# differ from these flags in options that change no declaration, such as -O2.
precompile() {
  local file=$PWD/build/lint/$1
  sed 's/.*/#include <&>/' >"$file.hpp"
  precompiled=(--system-header-prefix=shardwise/)
  grep -q '<shardwise/' "$file.hpp" || precompiled=()
  clang++-22 "${@:2}" "${precompiled[@]}" -fsyntax-only -Xclang -skip-function-bodies -Xclang -emit-pch \
    -Xclang -o -Xclang "$file.pch" "$file.hpp"
  precompiled+=(-Xclang -fno-validate-pch -include-pch "$file.pch")
}

# The tests' large units and the C implementation check the library's own code, so they load only what it includes.
dependencies() {
  grep -rhoP '^#include <\K[a-z_]+(?=>)' include --exclude=shardwise.h | sort -u
  echo nlohmann/json.hpp
}
library() { printf 'shardwise/%s\n' shardwise.hpp train.hpp checkpoint.hpp "$@"; }

host_sources() {
  local built=(run-clang-tidy-22 -p build/lint -quiet -config-file .clang-tidy -j "$(nproc)")
  local with_library='.*(_tests\.dir/Unity/|/shardwise_c\.cpp)' repeated='.*/exactness_fast_math\.dir/' in_c='.*\.c$' mpi
  precompile dependencies "${host[@]}" < <(dependencies)
  "${built[@]}" "${precompiled[@]/#/-extra-arg=}" "$with_library"
  precompile library "${host[@]}" < <(library cblas.hpp)
  "${built[@]}" "${precompiled[@]/#/-extra-arg=}" "^(?!$with_library|$repeated|$in_c)"
  "${built[@]}" "$in_c"

  # CMake does not build these.
  read -ra mpi <<<"$(mpicxx --showme:compile | sed 's/-I/-isystem /g')"
  printf '%s\n' tests/compile/misuse*.cpp tests/interop/{shards,layers}.cpp tests/packaging/consumer/main.cpp |
    "${each[@]}" "${host[@]}" "${mpi[@]}" "${precompiled[@]}"
  echo tests/packaging/c_consumer/main.c | "${each[@]}" -std=c11 "-I$PWD/include"
  echo tests/packaging/c_consumer/old_standard.cpp | "${each[@]}" -std=c++17 "-I$PWD/include"
}

torch_sources() {
  # shellcheck disable=SC2119
  install_torch
  find_libtorch
  precompile torch "${host[@]}" "${torch_includes[@]}" < <(echo torch/torch.h && dependencies)
  printf '%s\n' {tests/interop,bench}/libtorch.cpp | "${each[@]}" "${host[@]}" "${torch_includes[@]}" "${precompiled[@]}"
}

# clang-tidy reads the .cu files, and through them the kernels, as the host's side of a CUDA build.
cuda_sources() {
  local toolkit flags emulator=(tests/cuda/emulator/{.,ptx}/*.cpp) norm=(tests/cuda/{norm,shapes}.cu) others
  toolkit=$(dirname "$(realpath "$(command -v nvcc)")")/..
  flags=("-I$PWD/include" -isystem "$toolkit/include" -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS -DSHARDWISE_WITH_NCCL
    -DSHARDWISE_WITH_CHECKPOINT)
  precompile library "${host[@]}" "${flags[@]}" < <(library nccl.hpp)
  { together emulator.cpp "${emulator[@]}" && sources 'tests/cuda/*.cpp' "${emulator[@]/#/:!}"; } |
    "${each[@]}" "${host[@]}" "${flags[@]}" "${precompiled[@]}"

  flags+=(-std=c++20 -x cuda --cuda-host-only -nocudainc -nocudalib --cuda-path="$toolkit" -Wno-unknown-cuda-version
    -include scripts/cuda_prelude.hpp)
  mapfile -t others < <(sources ':(glob)tests/cuda/*.cu' "${norm[@]/#/:!}")
  precompile dependencies "${flags[@]}" < <(dependencies)
  { together library.cu "${others[@]}" && together norm.cu "${norm[@]}" include/shardwise/c_implementation.hpp; } |
    "${each[@]}" "${flags[@]}" "${precompiled[@]}"
  precompile library "${flags[@]}" < <(library cuda.cuh nccl.hpp cublas.hpp)
  sources '*.cu' ':(glob,exclude)tests/cuda/*.cu' | "${each[@]}" "${flags[@]}" "${precompiled[@]}"
}

host_sources
torch_sources
if command -v nvcc >/dev/null; then
  cuda_sources
else
  echo "Skipped: clang-tidy cannot read the CUDA sources, as nvcc was not found"
fi
