// What all layers share: the device, the optimizer, and the types of tensors and parameters.
// No placement is tracked by hand: each result's is in its type.
#pragma once

#include <cstdint>
#include <shardwise/train.hpp>
#include <string>

#include "config.hpp"

#ifdef __CUDACC__
#include "gpu.cuh"
#else
#include "cpu.hpp"
#endif

namespace llama {

using Mesh = Rank::Mesh;

template <class T, int Dims, class... P>
using Tensor = sw::TensorOn<Mesh, T, Dims, Rank::Device, P...>;

/// [tokens, width]
template <class T>
using Activations = Tensor<T, 2, Rows>;
/// [tokens, heads or hidden units]
template <class T>
using SplitActivations = Tensor<T, 2, Rows, sw::Shard<1, tp>>;
/// Activations that are still to be summed over tp.
template <class T>
using PendingActivations = Tensor<T, 2, Rows, sw::Partial<tp>>;

struct Context {
  Rank& rank;
  Config config;
  /// Off for a model whose weights will be loaded.
  bool random_weights = true;

  sw::AdamW<Mesh> optimizer{rank.mesh};
  sw::DataParallel<Mesh, sw::AdamWOptions, sw::Partial<dp>> parallel{optimizer, sw::Partial<dp>{}};
  /// The weights alone, under transformers' names.
  sw::StateDict weights{};
  std::uint64_t seed = 0;

  template <class X>
  void add_weight(const std::string& name, X& weight) {
    if constexpr (X::dims == 1) {
      sw::assign(weight, 1);
    } else if (random_weights) {
      sw::fill_normal(weight, ++seed, 0, 0.04);
    }
    weights.add(name, weight);
  }
};

/// A weight that is whole along dp. The backward pass adds to its gradient, and a step sums that over dp and clears it.
template <class T, int Dims, class... P>
struct Parameter {
  Parameter(Context& context, const std::string& module, const sw::Shape<Dims>& shape)
      : value(context.rank.zeros<T, P...>(shape)), grad(context.rank.zeros<T, sw::Partial<dp>, P...>(shape)) {
    context.add_weight(module + ".weight", value);
    context.parallel.add(module + ".weight", value, grad);
  }

  Tensor<T, Dims, P...> value;
  Tensor<T, Dims, sw::Partial<dp>, P...> grad;
};

/// Takes the sum over tp in place, if one is pending.
template <class X>
auto summed(const Mesh& mesh, X& x) {
  if constexpr (sw::HasPendingReduction<X>) {
    return sw::all_reduce(mesh, x);
  } else {
    return x.view();
  }
}

}  // namespace llama
