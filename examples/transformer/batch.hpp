// Cuts a stream of tokens into batches.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "context.hpp"

namespace llama {

/// [batch, context]
using Sequences = Tensor<std::int32_t, 2, Rows>;

/// Returns `count` sequences on the device. Sequence i starts at `tokens[start_of(i)]`.
template <class StartOf>
Sequences cut_sequences(const Context& context, std::span<const std::int32_t> tokens, int count, StartOf start_of) {
  const int length = context.config.context;
  auto sequences = sw::zeros<std::int32_t, Rows>(context.rank.mesh, sw::shape(count, length));
  for (std::int64_t row = 0; row < sequences.local_shape()[0]; ++row)
    std::copy_n(&tokens[start_of(sequences.local_offset()[0] + row)], length, sequences.data() + row * length);
  return context.rank.to_device(std::move(sequences));
}

struct Batch {
  Sequences inputs;
  Sequences targets;
};

/// The sequences start evenly spread over the tokens, and each moves on by one context in each step. So a batch depends
/// only on its step, which counts from 1, and not on the mesh.
inline Batch batch_at(const Context& context, std::span<const std::int32_t> tokens, std::int64_t step) {
  const Config& config = context.config;
  const std::int64_t starts = std::ssize(tokens) - config.context;
  const auto start_of = [&](std::int64_t i) {
    return (i * starts / config.batch + (step - 1) * config.context) % starts;
  };
  return {cut_sequences(context, tokens, config.batch, start_of),
          cut_sequences(context, tokens.subspan(1), config.batch, start_of)};
}

}  // namespace llama
