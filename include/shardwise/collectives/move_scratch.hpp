// The memory that moves keep between calls.
#pragma once

#include <cstddef>
#include <vector>

#include "round_builder.hpp"

namespace shardwise::detail {

/// For the data of one device.
class MoveScratch {
 public:
  Schedule schedule;  // of the call that is running
  Array<Move> small_moves;
  Array<Move> large_moves;
  Array<Segment> segments;

  /// Plans and graphs keep the addresses that they were given, so theirs is `lasting`: it lives as long as the mesh.
  /// Running out of memory leaves this rank behind the others, so it ends the mesh.
  std::byte* reserve(std::size_t bytes, bool lasting, const DeviceOperations& device, CudaStream stream) try {
    if (lasting || device.is_capturing(stream)) {
      if (bytes > lasting_bytes_) {
        const std::size_t rounded = std::size_t{2} << top_bit(bytes - 1);  // so that few sizes pile up
        lasting_.push_back(device.allocate_lasting(rounded));
        lasting_bytes_ = rounded;
      }
      return static_cast<std::byte*>(lasting_.back().get());
    }
    if (bytes > bytes_) {
      bytes_ = 0;
      memory_.reset();
      memory_ = device.allocate(bytes, stream);
      bytes_ = bytes;
    }
    return static_cast<std::byte*>(memory_.get());
  } catch (const Error& error) {
    throw MeshFailure(error.reason());
  }

 private:
  Storage memory_;
  std::size_t bytes_ = 0;
  std::vector<Storage> lasting_;
  std::size_t lasting_bytes_ = 0;
};

}  // namespace shardwise::detail
