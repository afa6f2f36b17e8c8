#!/usr/bin/env bash
# Installs what the tests need, builds them and runs them: tests/run.sh [SUITE]
#   (none)  the main suite
#   cuda    the CUDA programs, built with nvcc; the tests run their PTX on an emulator
#   cuda80  the same, with every test built both for sm_80 and for sm_90, and with and without fast-math
#   cuda12  that under CUDA 12.8; it needs micromamba, and installs that toolkit from conda-forge
#   slow    the examples, packaging, each public header alone, and the host kernels under fast-math
#   headers each inner header alone, and each public one under clang
#   nvcc    the host kernels, optimised, through nvcc
#   asan    AddressSanitizer and UndefinedBehaviorSanitizer
#   tsan    ThreadSanitizer
#   long    100,000 steps, 200 random kills, every fault in every operation, and a tensor of 8 GB
#   neon    the Arm kernels, under qemu-user
#   mpich   the MPI tests under MPICH
#   torch   libtorch, DTensor, torchrun, and checkpoints with Hugging Face's tools; it installs PyTorch
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
suite=${1:-default}
install_test_packages

preset=default
select=(--label-exclude "slow|headers")
targets=(main_programs)
configure=()
build=
case $suite in
  default) ;;
  slow) select=(--label-regex slow) targets=(all) ;;
  headers) select=(--label-regex headers) targets=(test_support) ;;
  cuda | cuda80 | cuda12)
    install_packages libbenchmark-dev
    preset=gpu
    select=(--label-regex nvcc)
    targets=(cuda_programs)
    configure=(-DSHARDWISE_EVERY_CUDA_BUILD=OFF)
    [ "$suite" = cuda ] || configure=(-DSHARDWISE_EVERY_CUDA_BUILD=ON "-DCMAKE_CUDA_ARCHITECTURES=80-real;90") build=build/$suite
    if [ "$suite" = cuda12 ]; then
      toolkit=$cache/cuda-12.8
      [ -x "$toolkit/bin/nvcc" ] || micromamba create -y -q -p "$toolkit" -c conda-forge cuda-version=12.8 \
        cuda-nvcc-impl cuda-cudart-dev cuda-nvtx-dev libcublas-dev nccl
      # Its NCCL needs the newer C++ runtime beside it, which is found only when a program starts.
      configure+=(-DCUDAToolkit_ROOT="$toolkit" -DNCCL_ROOT="$toolkit" -DCMAKE_EXE_LINKER_FLAGS="-Wl,--allow-shlib-undefined")
    fi
    ;;
  asan | tsan)
    install_packages libclang-rt-22-dev
    preset=$suite
    select=(--label-regex "$suite")
    targets=("${suite}_programs")
    ;;
  neon)
    install_packages g++-aarch64-linux-gnu qemu-user
    exec tests/other_toolchain.sh neon
    ;;
  nvcc) exec tests/other_toolchain.sh nvcc ;; # it rewrites host code, vector types included
  mpich)
    install_packages libmpich-dev mpich
    export MPIRUN=mpirun.mpich
    preset=mpich
    select=(--label-regex mpi)
    targets=(unit_tests math_tests exactness victim)
    ;;
  long | torch) targets=(unit_tests victim checkpoint_tests) ;;
  *) sed -n '2,/^set/s/^# //p' tests/run.sh >&2 && exit 2 ;;
esac

build=${build:-build/$preset}
cmake --preset "$preset" -B "$build" "${configure[@]}" >/dev/null
build_targets "$build" "${targets[@]}"
case $suite in
  torch) exec tests/interop/with_torch.sh ;;
  long)
    build/default/tests/unit_tests --test-suite=huge --no-skip
    build/default/tests/checkpoint/checkpoint_tests --test-suite=kills --no-skip
    exec python3 tests/faults/check.py build/default/tests/victim --long -v
    ;;
esac
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error --timeout 900 "${select[@]}"
