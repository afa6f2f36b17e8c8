#!/usr/bin/env bash
# Checks the format of all code, and runs clang-tidy, ruff, mypy and shellcheck over it.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
install_test_packages
install_packages clang-format-22 python3-venv shellcheck
if [ ! -x "$cache/lint/bin/mypy" ]; then
  echo "Installing ruff and mypy in $cache/lint"
  python3 -m venv "$cache/lint"
  "$cache/lint/bin/pip" install -q ruff mypy
fi

sources '*.[ch]' '*.[ch]pp' '*.inl' '*.cu' '*.cuh' | xargs clang-format-22 --dry-run --Werror
sources '*.sh' .ci/run | xargs shellcheck --external-sources --source-path=SCRIPTDIR --exclude=SC1091,SC2016,SC2034,SC2154
scripts/reference.sh
"$cache/lint/bin/ruff" check .
"$cache/lint/bin/ruff" format --check .
"$cache/lint/bin/mypy" bench scripts examples

echo "Running clang-tidy"
log=build/tidy.log
if ! scripts/tidy.sh >"$log" 2>&1; then
  grep -A3 'error:' "$log" || cat "$log"
  exit 1
fi
grep '^Skipped' "$log" || true
