// Walks a share of a piece list as dense runs of elements, whatever the pieces' strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../arguments/move.hpp"
#include "../measure/measurement.hpp"
#include "block_kernels.hpp"
#include "uncached_copy.hpp"

namespace shardwise::detail {

/// Work on the host is divided by bytes. Starting on a piece costs about as much as reading 256 more.
inline std::int64_t host_length(const Piece& piece) { return piece.count * size_of(piece.type) + 256; }

/// Elements [begin, end) of a piece, counted in memory order.
struct PieceRange {
  const Piece& piece;
  const Strides* strides;  // null if dense
  std::int64_t begin;
  std::int64_t end;

  /// The address of an element of a dense piece.
  [[nodiscard]] void* at(std::int64_t index) const {
    return static_cast<std::byte*>(piece.data) + index * size_of(piece.type);
  }

  /// The length of the `Strips` that cover a dense range's whole blocks, or 0 if so short a range gains nothing by
  /// them.
  [[nodiscard]] std::int64_t strip_length() const {
    return end - begin >= std::int64_t{16} * block_size ? (end - begin) / block_size * Strips::unit : 0;
  }
};

inline PieceRange whole_piece(const PieceList& list, int index) {
  const Piece& piece = list.pieces[index];
  return {piece, piece.strides < 0 ? nullptr : &list.strides[piece.strides], 0, piece.count};
}

/// One worker's equal part of a list's bytes. Pieces are cut only between blocks.
class WorkerShare {
 public:
  WorkerShare(const PieceList& list, int worker, int workers)
      : WorkerShare(list.length / workers * worker,
                    worker + 1 == workers ? list.length : list.length / workers * (worker + 1), list) {}

  [[nodiscard]] bool empty() const { return from_ == to_; }

  /// Removes the last `bytes` of the share, or all of it if it is shorter, and returns them.
  WorkerShare take_last(std::int64_t bytes) {
    const WorkerShare taken(larger(from_, to_ - bytes), to_, list_);
    to_ = taken.from_;
    last_ = taken.first_;
    return taken;
  }

  [[nodiscard]] int first() const { return first_; }
  [[nodiscard]] int last() const { return last_; }

  [[nodiscard]] PieceRange part_of(int index) const {
    PieceRange range = whole_piece(list_, index);
    if (index == first_) range.begin = element_at(range.piece, from_);
    if (index == last_) range.end = element_at(range.piece, to_);
    return range;
  }

 private:
  WorkerShare(std::int64_t from, std::int64_t to, const PieceList& list)
      : list_(list),
        from_(from),
        to_(to),
        first_(index_at(list.pieces, list.count, from_)),
        last_(list.count == 0 ? -1 : index_at(list.pieces, list.count, to_)) {}

  static std::int64_t element_at(const Piece& piece, std::int64_t position) {
    return smaller(piece.count, ceil_div((position - piece.start) / size_of(piece.type), block_size) * block_size);
  }

  const PieceList& list_;
  std::int64_t from_;
  std::int64_t to_;
  int first_;
  int last_;
};

template <class Word>
void copy_words(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
                std::int64_t count) {
  constexpr auto size = static_cast<std::int64_t>(sizeof(Word));
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step * size, from + i * from_step * size, size);
}

template <class Word>
std::uint64_t load_word(const std::byte* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

/// Writes at least 16 copies of one element.
inline void repeat_element(std::byte* to, const std::byte* from, std::int64_t count, int size) {
  // Multiplying spreads the element over a word. Narrow stores would stall the wide loads that follow them.
  const std::uint64_t word = size == 8   ? load_word<std::uint64_t>(from)
                             : size == 4 ? load_word<std::uint32_t>(from) * 0x0000000100000001
                             : size == 2 ? load_word<std::uint16_t>(from) * 0x0001000100010001
                                         : load_word<std::uint8_t>(from) * 0x0101010101010101;
  const std::uint64_t pattern[2] = {word, word};
  std::byte* last = to + count * size - sizeof pattern;
  for (; to < last; to += sizeof pattern) std::memcpy(to, pattern, sizeof pattern);
  std::memcpy(last, pattern, sizeof pattern);
}

inline void copy_elements(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
                          std::int64_t count, int size) {
  if (to_step == 1 && from_step == 1 && count * size >= 32) {
    std::memcpy(to, from, count * size);
  } else if (to_step == 1 && from_step == 0 && count > 16) {
    repeat_element(to, from, count, size);
  } else if (size == 1) {
    copy_words<std::uint8_t>(to, to_step, from, from_step, count);
  } else if (size == 2) {
    copy_words<std::uint16_t>(to, to_step, from, from_step, count);
  } else if (size == 4) {
    copy_words<std::uint32_t>(to, to_step, from, from_step, count);
  } else {
    copy_words<std::uint64_t>(to, to_step, from, from_step, count);
  }
}

/// Copies elements [first, first + count) of a strided block, in row-major order, to or from a dense buffer.
[[gnu::noinline]] inline void transfer(Direction direction, void* block, const Strides& strides, int size,
                                       std::int64_t first, std::int64_t count, void* buffer, bool uncached = false) {
  const int inner = strides.dims - 1;
  const std::int64_t step = strides.stride[inner];
  auto* dense = static_cast<std::byte*>(buffer);
  while (count > 0) {
    // Until an outer index changes, each row's offset is the last one's plus a stride, which saves the divisions.
    std::int64_t column = first % strides.extent[inner];
    std::int64_t row = strides.offset_of(first - column);
    std::int64_t rows =
        inner == 0 ? 1 : strides.extent[inner - 1] - first / strides.extent[inner] % strides.extent[inner - 1];
    for (; rows > 0 && count > 0; --rows, column = 0, row += strides.stride[larger(inner - 1, 0)]) {
      const std::int64_t length = smaller(count, strides.extent[inner] - column);
      std::byte* strided = static_cast<std::byte*>(block) + (row + column * step) * size;
      if (uncached && step == 1) {
        direction == Direction::pack ? copy_uncached(dense, strided, length * size)
                                     : copy_uncached(strided, dense, length * size);
      } else if (direction == Direction::pack) {
        copy_elements(dense, 1, strided, step, length, size);
      } else {
        copy_elements(strided, step, dense, 1, length, size);
      }
      dense += length * size;
      first += length;
      count -= length;
    }
  }
  if (uncached) finish_uncached_copies();
}

/// `size` is that of an element, in bytes.
inline void transfer(const Transfer& job, int size) {
  transfer(job.direction, job.block, job.strides, size, job.first, job.count, job.buffer, job.uncached);
}

/// Gives a range's elements a dense run at a time. A run never crosses a multiple of `block_size`.
/// Rows too short for vectors are packed into a buffer first.
class RunIterator {
 public:
  explicit RunIterator(const PieceRange& range)
      : range_(range), size_(size_of(range.piece.type)), index_(range.begin) {}

  /// Moves to the next run, if there is one.
  bool next() {
    index_ += count_;
    if (index_ >= range_.end) return false;
    count_ = static_cast<int>(smaller(range_.end - index_, block_size - index_ % block_size));
    if (range_.strides == nullptr) {
      data_ = range_.at(index_);
    } else {
      find_strided();
    }
    return true;
  }

  DenseRun operator*() const { return {data_, count_, prefetch_bytes_}; }
  /// The index in the piece of the run's first element.
  [[nodiscard]] std::int64_t index() const { return index_; }

  /// Call this after changing the run, to write it back if it was packed into the buffer.
  void commit() {
    if (data_ == buffer_)
      transfer(Direction::unpack, range_.piece.data, *range_.strides, size_, index_, count_, buffer_);
  }

 private:
  [[gnu::noinline]] void find_strided() {
    const Strides& strides = *range_.strides;
    if (const std::int64_t run = strides.run(); run >= 128) {
      count_ = static_cast<int>(smaller<std::int64_t>(count_, run - index_ % run));
      data_ = static_cast<std::byte*>(range_.piece.data) + strides.offset_of(index_) * size_;
      // In a short row, what comes next is the next row and not the gap.
      if (run > 4 * block_size) return;
      prefetch_bytes_ = static_cast<int>(smaller<std::int64_t>(strides.stride[strides.dims - 2] * size_, INT32_MAX));
      // An unaligned row ends in one more cache line than the kernels prefetch.
      prefetch(data_, std::int64_t{count_} * size_ - 1 + prefetch_bytes_);
    } else {
      transfer(Direction::pack, range_.piece.data, strides, size_, index_, count_, data_ = buffer_);
    }
  }

  const PieceRange& range_;
  int size_;
  std::int64_t index_;
  int count_ = 0;
  int prefetch_bytes_ = DenseRun::usual_prefetch_bytes;
  void* data_ = nullptr;
  alignas(64) std::byte buffer_[block_size * sizeof(double)];
};

}  // namespace shardwise::detail
