// Keeps a list of pieces in device memory, uploading it only when it changes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "../../core/array.hpp"
#include "../../core/cuda_runtime.hpp"
#include "tiling.hpp"

namespace shardwise::detail::gpu {

/// The pieces are sorted by element type, since each type has kernels of its own.
class ResidentList {
 public:
  /// This never waits. It allocates only if the list is new and no earlier upload's memory is free and large enough.
  void set(std::span<const Piece> given, std::span<const Strides> strides) {
    const std::int64_t length = sort_by_type(given);
    const std::span<const Piece> pieces = sorted_;
    if (current_ >= 0 && holds(pieces, strides)) return;
    current_ = -1;
    Upload& copy = free_upload(pieces.size_bytes() + strides.size_bytes());
    if (!pieces.empty()) std::memcpy(copy.staged.get(), pieces.data(), pieces.size_bytes());
    if (!strides.empty()) std::memcpy(copy.staged.get() + pieces.size_bytes(), strides.data(), strides.size_bytes());
    list_ = {reinterpret_cast<const Piece*>(copy.resident.get()),
             reinterpret_cast<const Strides*>(copy.resident.get() + pieces.size_bytes()),
             static_cast<int>(pieces.size()), length};
    bytes_ = pieces.size_bytes() + strides.size_bytes();
    current_ = static_cast<int>(&copy - uploads_.data());
    uploaded_ = false;
  }

  /// Makes the list ready for kernels on `stream`.
  void upload(cudaStream_t stream, bool capturing) {
    if (current_ < 0) return;
    Upload& copy = uploads_[current_];
    copy.captured |= capturing;
    if (uploaded_) return;
    copy_async(copy.resident.get(), copy.staged.get(), bytes_, stream);
    if (capturing) return;  // the copy happens only if the graph is launched
    SHARDWISE_CUDA(cudaEventRecord, copy.copied.get(), stream);
    uploaded_ = true;
  }

  [[nodiscard]] const PieceList& list() const { return list_; }
  [[nodiscard]] const Piece* host_pieces() const { return sorted_.data(); }
  [[nodiscard]] TileRange tiles_of_type(int type) const { return of_type_[type]; }

  /// Where one of the sorted pieces stood in the list that was given.
  [[nodiscard]] int place_as_given(int index) const { return places_[index]; }

 private:
  struct Upload {
    std::size_t capacity;
    PinnedMemory<std::byte> staged;
    DeviceMemory<std::byte> resident;
    Event copied;
    bool captured = false;  // a graph may read it at any time, so it is never reused
  };

  /// Returns the number of tiles.
  std::int64_t sort_by_type(std::span<const Piece> given) {
    sorted_.clear();
    places_.clear();
    std::int64_t length = 0;
    for (int type = 0; type < dtype_count; ++type) {
      of_type_[type].first = length;
      for (std::size_t i = 0; i < given.size(); ++i) {
        if (given[i].type != static_cast<DType>(type)) continue;
        sorted_.push_back(given[i]).start = length;
        places_.push_back(static_cast<int>(i));
        length += tiles_of(given[i]);
      }
      of_type_[type].last = length;
    }
    return length;
  }

  [[nodiscard]] bool holds(std::span<const Piece> pieces, std::span<const Strides> strides) const {
    if (bytes_ != pieces.size_bytes() + strides.size_bytes() || list_.count != static_cast<int>(pieces.size()))
      return false;
    const std::byte* staged = uploads_[current_].staged.get();
    return std::equal(pieces.begin(), pieces.end(), reinterpret_cast<const Piece*>(staged)) &&
           std::equal(strides.begin(), strides.end(), reinterpret_cast<const Strides*>(staged + pieces.size_bytes()));
  }

  // Kernels that still read an upload's device memory come before its next use in stream order.
  Upload& free_upload(std::size_t bytes) {
    const BesideCapture allowed;
    for (Upload& copy : uploads_) {
      if (!copy.captured && copy.capacity >= bytes && is_ready(cudaEventQuery(copy.copied.get()), "cudaEventQuery"))
        return copy;
    }
    const std::size_t capacity = std::size_t{2} << top_bit(larger<std::size_t>(bytes, 2048));
    uploads_.push_back(
        {capacity, allocate_pinned<std::byte>(capacity), allocate_on_gpu<std::byte>(capacity), make_event()});
    return uploads_.back();
  }

  Array<Piece> sorted_;
  Array<int> places_;
  TileRange of_type_[dtype_count];
  std::vector<Upload> uploads_;
  int current_ = -1;
  PieceList list_;
  std::size_t bytes_ = 0;
  bool uploaded_ = false;
};

}  // namespace shardwise::detail::gpu
