#!/usr/bin/env bash
# Compares the Llama example with transformers. Arguments go to unittest. It downloads SmolLM2-135M-Instruct.
set -euo pipefail
source "$(dirname "$0")/../../scripts/setup.sh"
install_torch transformers
[ -e build/default/build.ninja ] || cmake --preset default >/dev/null
cmake --build build/default --parallel "$(nproc)" --target train_transformer
"$torch_python" tests/interop/llama.py build/default/examples/train_transformer "$@"
