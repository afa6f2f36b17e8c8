#!/usr/bin/env bash
# Uses the library from outside, in each of the three ways.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

consume() {
  for project in consumer c_consumer; do
    # The C implementation is several times quicker to build unoptimised.
    cmake -S "$root/tests/packaging/$project" -B "$1/$project" "$2" -DCMAKE_BUILD_TYPE=None >/dev/null
    cmake --build "$1/$project" >/dev/null
    "$1/$project/consumer"
  done
}

echo "find_package, installed with every optional dependency hidden"
hidden=()
for package in MPI Gloo OpenMP CUDAToolkit doctest benchmark Python3; do hidden+=("-DCMAKE_DISABLE_FIND_PACKAGE_$package=ON"); done
cmake -S "$root" -B bare -DBUILD_TESTING=OFF --no-warn-unused-cli "${hidden[@]}" >/dev/null
cmake --install bare --prefix prefix >/dev/null
consume installed "-DCMAKE_PREFIX_PATH=$scratch/prefix"

echo "FetchContent from a git URL"
git init -q -b main origin
cp -r "$root/CMakeLists.txt" "$root/cmake" "$root/include" origin
git -C origin add -A
git -C origin -c user.name=test -c user.email=test@example.invalid commit -qm snapshot
consume fetched "-DSHARDWISE_URL=file://$scratch/origin"

echo "-I include"
c++ -std=c++20 -I "$root/include" "$root/examples/quickstart.cpp" -o quickstart
[ "$(./quickstart | grep -c 'norm 13')" = 2 ]

echo "files built with and without OpenMP, in either link order"
c++ -std=c++20 -I "$root/include" -c "$root/tests/packaging/mixed_openmp.cpp" -fopenmp -o with.o
c++ -std=c++20 -I "$root/include" -c "$root/tests/packaging/mixed_openmp.cpp" -o without.o
c++ -fopenmp with.o without.o -o with_first
c++ -fopenmp without.o with.o -o without_first
OMP_NUM_THREADS=2 ./with_first
OMP_NUM_THREADS=2 ./without_first
