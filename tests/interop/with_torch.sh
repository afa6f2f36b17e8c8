#!/usr/bin/env bash
# The tests that need PyTorch: libtorch's adapter and optimizers, DTensor's shards, layers, torchrun, checkpoints, Llama.
set -euo pipefail
source "$(dirname "$0")/../../scripts/setup.sh"
install_torch transformers
mkdir -p build/torch
g++ -std=c++20 -Wall -Wextra -Werror -Iinclude tests/interop/shards.cpp -o build/torch/shards &
compile_with_torch tests/interop/libtorch.cpp -o build/torch/libtorch
wait $!
build/torch/libtorch
g++ -std=c++20 -Wall -Wextra -Werror -Iinclude tests/interop/two_gloos.cpp -Wl,--no-as-needed "${torch_libraries[@]}" \
  "$(g++ -print-file-name=libgloo.so)" -o build/torch/two_gloos
build/torch/two_gloos build/torch/rendezvous
build/torch/shards >build/torch/shards.txt
GLOO_SOCKET_IFNAME=lo "$torch_python" -m torch.distributed.run --nproc-per-node=4 --master-addr=127.0.0.1 --master-port=$((20000 + $$ % 9999)) \
  tests/interop/dtensor.py build/torch/shards.txt
echo "DTensor's shards are the same"
g++ -std=c++20 -Wall -Wextra -Werror -Iinclude tests/interop/layers.cpp -o build/torch/layers -lopenblas
build/torch/layers | "$torch_python" tests/interop/layers.py
TORCHRUN=$(dirname "$torch_python")/torchrun python3 tests/faults/check.py build/default/tests/victim Launchers.test_torchrun
tests/interop/checkpoints.sh
tests/interop/llama.sh
