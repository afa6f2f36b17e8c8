// The back end of a single rank.
#pragma once

#include <span>

#include "backend.hpp"

namespace shardwise {

/// A back end with one rank, for a program or a GPU that has no communicator: `make_mesh<dp>({1}, Solo{})`.
struct Solo {
  /// It counts as a host back end.
  using device = Cpu;

  /// Returns this rank's number, which is 0.
  [[nodiscard]] static int rank() { return 0; }
  /// Returns the number of ranks, which is 1.
  [[nodiscard]] static int size() { return 1; }

  /// Throws `Error`, since there is no peer.
  static void exchange(std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/) {
    detail::fail({"a group of one has no peer to exchange with"});
  }
};

}  // namespace shardwise
