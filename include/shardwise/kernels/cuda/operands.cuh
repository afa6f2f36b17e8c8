// Loads a chunk of each of a formula's operands, and evaluates the formula on them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "chunk.cuh"

namespace shardwise::detail::gpu {

/// The size of a formula's narrowest input, and the sizes of all its inputs together.
template <class Formula>
struct InputSizes {
  static constexpr int narrowest = sizeof(double);
  static constexpr int total = 0;
};

template <class T>
struct InputSizes<Input<T>> {
  static constexpr int narrowest = sizeof(T);
  static constexpr int total = sizeof(T);
};

template <class Op, class Indices, class... A>
struct InputSizes<Applied<Op, Indices, A...>> {
  static constexpr int narrowest = [] {
    int size = sizeof(double);
    ((size = smaller(size, InputSizes<A>::narrowest)), ...);
    return size;
  }();
  static constexpr int total = (0 + ... + InputSizes<A>::total);
};

/// How many elements a chunk has, so that the narrowest operand fills a packet, and how many chunks are in flight.
template <class Formula, class Out = double>
struct ChunkShape {
  static constexpr int length = packet_bytes / smaller<int>(sizeof(Out), InputSizes<Formula>::narrowest);
  static constexpr int batch = length * InputSizes<Formula>::total <= most_bytes_for_two_chunks ? 2 : 1;
};

/// A chunk's place in each operand of a space. The chunk runs along the last dimension.
template <int Count>
struct Cursor {
  const Space<Count>& space;
  std::int64_t offset[Count] = {};
  SlotRange valid{};

  /// Moves to the row-major `index` among the first `dims` dimensions.
  __device__ void seek(std::int64_t index, int dims) {
#pragma unroll 1
    for (int dim = dims - 1; dim > 0; --dim) {
      const std::int64_t outer = index / space.extent[dim];
      advance(dim, index - outer * space.extent[dim]);
      index = outer;
    }
    if (dims > 0) advance(0, index);
  }

  __device__ void advance(int dim, std::int64_t steps) {
#pragma unroll
    for (int i = 0; i < Count; ++i) offset[i] += steps * space.operand[i].stride[dim];
  }

  [[nodiscard]] __device__ std::int64_t stride(int operand) const {
    return space.operand[operand].stride[space.dims - 1];
  }

  template <class T>
  [[nodiscard]] __device__ T* address(int operand) const {
    return static_cast<T*>(space.operand[operand].data) + offset[operand];
  }

  /// `Aligned` promises a whole chunk that is dense and aligned, unless it is a broadcast.
  template <class T, int Length, bool Aligned = false>
  [[nodiscard]] __device__ Chunk<T, Length> load(int operand) const {
    const auto* first = address<const BitsOf<T>>(operand);
    if (stride(operand) == 0)
      return Chunk<T, Length>::of_bits([broadcast = *first](int /*slot*/) { return broadcast; });
    return Aligned ? Chunk<T, Length>::load(first) : Chunk<T, Length>::load(first, stride(operand), valid);
  }

  [[nodiscard]] __device__ std::uint64_t counter(int operand, int slot) const {
    return space.operand[operand].counter_at(offset[operand] + slot * stride(operand));
  }
};

template <int Count>
struct AlignedCursor {
  const Cursor<Count>& cursor;

  template <class T, int Length>
  [[nodiscard]] __device__ Chunk<T, Length> load(int operand) const {
    return cursor.template load<T, Length, true>(operand);
  }
};

/// A whole chunk's place in a space of one dimension, whose operands are all dense and aligned.
template <int Count>
struct DenseCursor {
  const Space<Count>& space;
  std::int64_t index;

  template <class T, int Length>
  [[nodiscard]] __device__ Chunk<T, Length> load(int operand) const {
    return Chunk<T, Length>::load(static_cast<const T*>(space.operand[operand].data) + index);
  }

  [[nodiscard]] __device__ std::uint64_t counter(int operand, int slot) const {
    return space.operand[operand].counter_at(index + slot);
  }
};

/// A formula's inputs in registers. The first of them is operand `First` of the space. A constant has none.
template <class Formula, int Length, int First = 1>
struct LoadedInputs {
  template <class Source>
  __device__ void load(const Source& /*source*/) {}

  template <class V>
  [[nodiscard]] __device__ V value(const Formula& constant, int slot) const {
    return scalar::evaluate<V, 0>(constant, *this, slot);
  }
};

template <class T, int Length, int First>
struct LoadedInputs<Input<T>, Length, First> {
  Chunk<T, Length> chunk;

  template <class Source>
  __device__ void load(const Source& source) {
    chunk = source.template load<T, Length>(First);
  }

  template <class V>
  [[nodiscard]] __device__ V value(Input<T> formula, int slot) const {
    return scalar::evaluate<V, 0>(formula, *this, slot);
  }

  template <int Index>
  [[nodiscard]] __device__ const LoadedInputs& input() const {
    return *this;
  }
};

template <int Length, int First>
struct LoadedInputs<Random, Length, First> {
  std::uint64_t counters[Length] = {};

  template <class Source>
  __device__ void load(const Source& source) {
#pragma unroll
    for (int slot = 0; slot < Length; ++slot) counters[slot] = source.counter(First, slot);
  }

  template <class V>
  [[nodiscard]] __device__ V value(const Random& random, int slot) const {
    const void* const input = counters;
    return scalar::evaluate<V, 0>(random, &input, slot);
  }
};

template <class Op, std::size_t... I, class... A, int Length, int First>
struct LoadedInputs<Applied<Op, std::index_sequence<I...>, A...>, Length, First>
    : Argument<I, LoadedInputs<A, Length, First + inputs_before<I, A...>>>... {
  template <class Source>
  __device__ void load(const Source& source) {
    (argument<I>(*this).load(source), ...);
  }

  template <class V>
  [[nodiscard]] __device__ V value(const Applied<Op, std::index_sequence<I...>, A...>& node, int slot) const {
    return scalar::evaluate<V, 0>(node, *this, slot);
  }

  /// The input with this index, counted from this node's first.
  template <int Index>
  [[nodiscard]] __device__ const auto& input() const {
    constexpr std::size_t holder = (0 + ... + (inputs_before<I, A...> + A::inputs <= Index ? 1 : 0));
    return argument<holder>(*this).template input<Index - inputs_before<holder, A...>>();
  }

 private:
  template <std::size_t Index, class Part>
  __device__ static Part& argument(Argument<Index, Part>& of) {
    return of.formula;
  }

  template <std::size_t Index, class Part>
  __device__ static const Part& argument(const Argument<Index, Part>& of) {
    return of.formula;
  }
};

}  // namespace shardwise::detail::gpu
