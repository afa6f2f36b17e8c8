#!/usr/bin/env bash
# Installs what the tests need, builds them and runs them: tests/run.sh [SUITE]
#   (none)  the main suite          slow  every header alone, and fast-math under clang
#   asan    ASan and UBSan          tsan  ThreadSanitizer
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
suite=${1:-default}
install_test_packages

preset=default
select=(--label-exclude slow)
targets=(all)
case $suite in
  default) ;;
  slow) select=(--label-regex slow) ;;
  asan | tsan)
    install_packages libclang-rt-19-dev
    preset=$suite
    select=(--label-regex "$suite")
    targets=("${suite}_programs")
    ;;
  *) sed -n '2,/^set/s/^# //p' tests/run.sh >&2 && exit 2 ;;
esac

cmake --preset "$preset" >/dev/null
cmake --build "build/$preset" --parallel "$(nproc)" --target "${targets[@]}"
ctest --test-dir "build/$preset" --parallel "$(nproc)" --output-on-failure --no-tests=error --timeout 900 "${select[@]}"
