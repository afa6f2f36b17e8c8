// Runs the tensor math's laws on the host.
#pragma once

#include "whole.hpp"

struct HostRig {
  static constexpr int long_extent = 300;
  Square mesh;

  static void run(int dp_size, int tp_size, sw::FunctionRef<void(HostRig&)> body) {
    on_square(dp_size, tp_size, [&](const Square& mesh) {
      HostRig rig{mesh};
      body(rig);
    });
  }

  template <class X>
  [[nodiscard]] X to_device(X tensor) const {
    return tensor;
  }
};

using Rig = HostRig;
