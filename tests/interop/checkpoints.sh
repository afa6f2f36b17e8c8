#!/usr/bin/env bash
# Exchanges checkpoints with safetensors, PyTorch and transformers. Arguments go to unittest. It downloads distilgpt2.
set -euo pipefail
source "$(dirname "$0")/../../scripts/setup.sh"
install_torch transformers
"$torch_python" -c 'import xxhash' 2>/dev/null || "$torch_python" -m pip install -q xxhash
[ -e build/default/build.ninja ] || cmake --preset default >/dev/null
cmake --build build/default --parallel "$(nproc)" --target convert_checkpoint known_checkpoint
"$torch_python" tests/interop/checkpoints.py build/default "$@"
