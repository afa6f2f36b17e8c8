// Cuts the ranks' shares of many tensors into messages, and keeps the description where a device's kernels can read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../kernels/arguments/message.hpp"
#include "blocks.hpp"
#include "move_kernels.hpp"

namespace shardwise::detail {

class MessageTable {
 public:
  /// One message's place in the table.
  struct Entry {
    int first_range = 0;
    int range_count = 0;
    std::int64_t length = 0;
  };

  /// Call this for each peer in turn, and then `add_tensor`.
  void add_share(const BlockInMemory& block, std::int64_t first, std::int64_t count) {
    const bool is_strided = count > 0 && !block.strides.dense();
    if (is_strided && (strides_.empty() || strides_.back() != block.strides)) strides_.push_back(block.strides);
    shares_.push_back({block.data, first, count, is_strided ? strides_.size() - 1 : -1});
  }

  /// Appends the shares that were just added to the open message. Calls `on_full` with each message that reaches
  /// `capacity` elements, which is a multiple of the ranges' alignment. `range` gives the members that its ranges
  /// share.
  void add_tensor(MessageRange range, std::int64_t capacity, FunctionRef<void(const Entry&)> on_full) {
    range.shares = std::exchange(listed_shares_, shares_.size());
    std::int64_t longest = 0;
    for (int i = range.shares; i < shares_.size(); ++i) longest = larger(longest, shares_[i].count);
    for (range.first = 0; range.first < longest; range.first += range.count) {
      range.start = open_.length;
      range.count = smaller(longest - range.first, capacity - open_.length);
      ranges_.push_back(range);
      ++open_.range_count;
      open_.length += ceil_div(range.count, MessageRange::alignment) * MessageRange::alignment;
      if (open_.length == capacity) end_message(on_full);
    }
  }

  /// Calls `on_end` with the open message, unless it is empty.
  void end_message(FunctionRef<void(const Entry&)> on_end) {
    if (open_.length > 0) on_end(std::exchange(open_, {ranges_.size()}));
  }

  /// Call this after the last tensor. The copy is ordered on `stream`.
  void upload(const DeviceOperations& device, CudaStream stream) {
    const auto copy = [&]<class T>(const Array<T>& items, Storage& memory) {
      if (!device.on_cuda || items.empty()) return items.data();
      memory = device.allocate_lasting(items.size() * sizeof(T));
      device.copy(memory.get(), items.data(), items.size() * sizeof(T), stream);
      return static_cast<T*>(memory.get());
    };
    on_device_ = {copy(ranges_, memory_[0]), copy(shares_, memory_[1]), copy(strides_, memory_[2])};
  }

  [[nodiscard]] Message message(const Entry& entry) const {
    return {on_device_.ranges + entry.first_range, on_device_.shares, on_device_.strides, entry.range_count,
            entry.length};
  }

 private:
  Array<MessageRange> ranges_;
  Array<PeerShare> shares_;
  Array<Strides> strides_;
  int listed_shares_ = 0;
  Entry open_;
  Message on_device_;
  Storage memory_[3];
};

}  // namespace shardwise::detail
