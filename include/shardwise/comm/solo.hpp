// The back end of a single rank.
#pragma once

#include <span>

#include "backend.hpp"

namespace shardwise {

/// A group of one, for a program or a GPU that has no communicator: `make_mesh<dp>({1}, Solo{})`.
struct Solo {
  using device = Cpu;

  [[nodiscard]] static int rank() { return 0; }
  [[nodiscard]] static int size() { return 1; }

  static void exchange(std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/) {
    detail::fail({"a group of one has no peer to exchange with"});
  }
};

}  // namespace shardwise
