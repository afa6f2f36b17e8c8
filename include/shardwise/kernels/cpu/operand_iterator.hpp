// Walks several strided operands in step, as dense runs whose lengths suit the vector loops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "../arguments/formula.hpp"
#include "runs.hpp"

namespace shardwise::detail {

/// A `Space` without its size in its type.
struct SpaceRef {
  int dims;
  const std::int64_t* extent;
  std::span<const Operand> operands;

  template <int Count>
  SpaceRef(const Space<Count>& space) : dims(space.dims), extent(space.extent), operands(space.operand) {}
};

/// An operand that is not dense over a run goes through a buffer. So does a run shorter than one step of the vector
/// loop, which is padded with its last element.
class OperandIterator {
 public:
  static constexpr int buffered_run = 1024;

  /// With `writes`, operand 0 is written and not read; without, it is ignored.
  OperandIterator(SpaceRef space, int step, bool writes, std::int64_t longest_run)
      : space_(space), step_(step), writes_(writes), row_(space.extent[space.dims - 1]), longest_(longest_run) {
    by_rows_ = space.dims == 1 || row_ >= 64;
    for (std::size_t i = writes ? 0 : 1; i < space.operands.size(); ++i) {
      dense_[i] = is_dense(space.operands[i]);
      if (!dense_[i]) longest_ = smaller<std::int64_t>(longest_, buffered_run);
    }
  }

  /// Starts on elements [begin, end), counted row-major.
  void seek(std::int64_t begin, std::int64_t end) {
    index_ = begin;
    end_ = end;
    valid_ = 0;
  }

  [[gnu::noinline]] bool next() {
    if (writes_ && valid_ > 0 && pointers_[0] == buffers_[0]) copy_run(Direction::unpack, 0);
    index_ += valid_;
    if (index_ >= end_) return false;
    find_position();
    valid_ = smaller(smaller(end_ - index_, longest_), by_rows_ ? row_ - at_[space_.dims - 1] : longest_);
    if (valid_ > step_) valid_ &= -step_;
    for (std::size_t i = writes_ ? 0 : 1; i < space_.operands.size(); ++i) {
      const Operand& operand = space_.operands[i];
      std::int64_t offset = 0;
      for (int dim = 0; dim < space_.dims; ++dim) offset += at_[dim] * operand.stride[dim];
      if (dense_[i] && valid_ >= step_) {
        pointers_[i] = static_cast<std::byte*>(operand.data) + offset * operand.size;
      } else {
        fill_buffer(i, offset);
      }
    }
    return true;
  }

  [[nodiscard]] void* const* pointers() const { return pointers_; }
  [[nodiscard]] std::int64_t valid() const { return valid_; }
  /// Whether the run's inputs lie in their own memory, and not in buffers.
  [[nodiscard]] bool in_place() const {
    for (std::size_t i = 1; i < space_.operands.size(); ++i) {
      if (pointers_[i] == buffers_[i]) return false;
    }
    return true;
  }
  /// The run's length with its padding, which `valid` leaves out.
  [[nodiscard]] std::int64_t count() const { return larger(valid_, step_); }

 private:
  /// A run usually follows the last in its row or starts the next row, which takes no division to find.
  void find_position() {
    const int last = space_.dims - 1;
    at_[last] += index_ - std::exchange(index_of_position_, index_);
    if (last == 0 || (at_[last] >= 0 && at_[last] < row_)) return;
    if (at_[last] == row_ && ++at_[last - 1] < space_.extent[last - 1]) {
      at_[last] = 0;
      return;
    }
    at_[0] = index_;
    for (int dim = last; dim > 0; --dim) {
      at_[dim] = at_[0] % space_.extent[dim];
      at_[0] /= space_.extent[dim];
    }
  }

  [[nodiscard]] bool is_dense(const Operand& operand) const {
    std::int64_t expected = 1;
    for (int dim = space_.dims - 1; dim >= (by_rows_ ? space_.dims - 1 : 0); expected *= space_.extent[dim--]) {
      if (operand.stride[dim] != expected) return false;
    }
    return operand.data != nullptr;
  }

  [[nodiscard]] Strides strides_of(const Operand& operand) const {
    Strides strides{.dims = space_.dims};
    std::memcpy(strides.extent, space_.extent, sizeof strides.extent);
    std::memcpy(strides.stride, operand.stride, sizeof strides.stride);
    return strides;
  }

  void copy_run(Direction direction, std::size_t i) {
    const Operand& operand = space_.operands[i];
    transfer(direction, operand.data, strides_of(operand), operand.size, index_, valid_, buffers_[i]);
  }

  [[gnu::noinline]] void fill_buffer(std::size_t i, std::int64_t offset) {
    const Operand& operand = space_.operands[i];
    std::byte* to = buffers_[i];
    pointers_[i] = to;
    if (i == 0) return;
    const std::int64_t step = operand.stride[space_.dims - 1];
    if (operand.data == nullptr) {
      auto* counters = reinterpret_cast<std::uint64_t*>(to);
      const std::int64_t length = valid_;
      const Operand source = operand;  // a copy that the stores cannot alias
      const Strides strides = strides_of(operand);
      if (by_rows_) {
        for (std::int64_t j = 0; j < length; ++j) counters[j] = source.counter_at(offset + j * step);
      } else {
        for (std::int64_t j = 0; j < length; ++j) counters[j] = source.counter_at(strides.offset_of(index_ + j));
      }
    } else if (by_rows_) {
      // A broadcast element that already fills the buffer need not be copied again.
      const std::byte* from = static_cast<const std::byte*>(operand.data) + offset * operand.size;
      if (step == 0 && sources_[i].from == from && sources_[i].count >= count()) return;
      sources_[i] = {from, count()};
      copy_elements(to, 1, from, step, valid_, operand.size);
    } else {
      copy_run(Direction::pack, i);
    }
    if (valid_ < step_)
      copy_elements(to + valid_ * operand.size, 1, to + (valid_ - 1) * operand.size, 0, count() - valid_, operand.size);
  }

  /// The element that a buffer was last filled from, and how many copies of it a broadcast left there.
  struct BufferSource {
    const std::byte* from;
    std::int64_t count;
  };

  SpaceRef space_;
  std::int64_t step_;
  bool writes_;
  bool by_rows_ = true;
  std::int64_t row_;
  std::int64_t longest_;
  std::int64_t index_ = 0;
  std::int64_t end_ = 0;
  std::int64_t valid_ = 0;
  std::int64_t at_[max_dims] = {};  // the coordinates of the element `index_of_position_`
  std::int64_t index_of_position_ = 0;
  bool dense_[max_operands] = {};
  void* pointers_[max_operands] = {};
  BufferSource sources_[max_operands] = {};
  alignas(64) std::byte buffers_[max_operands][buffered_run * sizeof(double)];
};

}  // namespace shardwise::detail
