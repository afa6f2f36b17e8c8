// Gives every holder of a replicated gradient the first holder's bits, so that their parameters stay equal.
#pragma once

#include <cstddef>
#include <cstdint>

#include "compare_copies.hpp"

namespace shardwise::detail {

/// The gradients of one group of holders are packed together, and pass down a binary tree in rounds.
class FirstCopyBroadcast {
 public:
  void plan(const GradTable& table) {
    gradients_.clear();
    groups_.clear();
    balance_ = 0;
    if (!table.problems.empty()) return;
    for (const KeyedIndex& item : entries_with_copies(table)) {
      const Entry& entry = table.list.entries[item.index];
      const RankGroup& holders = table.sharings.kinds[table.states[item.index].list_position.sharing].copies;
      if (groups_.empty() || groups_.back().holders.id() != holders.id())
        groups_.push_back({holders, TreeNeighbours(holders, 2)});
      Group& group = groups_.back();
      gradients_.push_back({entry.memory, entry.strides(), entry.count(), groups_.size() - 1, group.bytes});
      group.bytes += ceil_div(entry.count() * size_of(entry.memory.type), alignment) * alignment;
    }
    for (const Group& group : groups_) balance_ += Listing{group.holders, hash_of(group.bytes)}.balance();
  }

  /// Sums to zero over the ranks if they are about to send and receive alike.
  [[nodiscard]] std::uint64_t balance() const { return balance_; }

  /// Collective, if the folded record says that the table's copies are not bit-equal. It waits.
  void run_if_unequal(MeshState& mesh, const GradTable& table, const Record& record) {
    if (record.measurement.hash == 0) return;
    plan(table);
    if (!mesh.cuda || record.agreement.has(Agreement::has_copies_on_host)) {
      run_through_host(mesh.for_host_bytes(), table.device.get());
    } else if (table.uses_cuda()) {
      enqueue_on_device(*mesh.cuda, *table.device, nullptr, true);
      mesh.cuda->wait();
    }
  }

  /// Collective over each group of holders, for gradients that are all on GPUs. It only enqueues. `skipped` is null,
  /// or a flag in device memory that cancels the writes. A rank that is not `sound` leaves its gradients alone.
  void enqueue_on_device(CudaChannel& channel, DevicePasses& device, const bool* skipped, bool sound) {
    send_down_trees(channel, device.lasting_buffer(buffer_bytes()), [&](const Memory& memory, Transfer part) {
      if (part.direction == Direction::unpack) part.skipped = skipped;
      if (sound) device.enqueue_transfer(memory.type, part);
    });
  }

 private:
  static constexpr std::int64_t alignment = 16;
  static constexpr std::int64_t round_bytes = std::int64_t{16} << 20;

  struct Group {
    RankGroup holders;
    TreeNeighbours tree;
    std::int64_t bytes = 0;
  };

  struct Gradient {
    Memory memory;
    Strides strides;
    std::int64_t count;
    int group;
    std::int64_t start;  // in its group's bytes
  };

  /// Collective over each group of holders. `device` is needed only for gradients on a GPU.
  void run_through_host(Channel& channel, DevicePasses* device) {
    send_down_trees(channel, host_buffer_.resize(buffer_bytes()), [device](const Memory& memory, const Transfer& part) {
      if (memory.on_cuda) return device->transfer_with_host(memory.type, part);
      transfer(part, size_of(memory.type));
    });
  }

  [[nodiscard]] std::size_t buffer_bytes() const {
    std::int64_t most = 0;
    for (const Group& group : groups_) most = larger(most, group.bytes);
    return smaller(most, round_bytes);
  }

  template <class Copy>
  void send_down_trees(Channel& channel, std::byte* buffer, Copy copy) const {
    for (int group = 0; group < groups_.size(); ++group) {
      const TreeNeighbours& tree = groups_[group].tree;
      for (std::int64_t begin = 0; begin < groups_[group].bytes; begin += round_bytes) {
        const std::int64_t bytes = smaller(round_bytes, groups_[group].bytes - begin);
        tree.pass_down(channel, nullptr, buffer, bytes);
        for (const Gradient& gradient : gradients_) {
          const int size = size_of(gradient.memory.type);
          const std::int64_t first = larger<std::int64_t>(0, begin - gradient.start) / size;
          const std::int64_t last = smaller(gradient.count, (begin + bytes - gradient.start) / size);
          if (gradient.group != group || first >= last) continue;
          copy(gradient.memory,
               Transfer{tree.parent < 0 ? Direction::pack : Direction::unpack, gradient.memory.data, gradient.strides,
                        first, last - first, buffer + (gradient.start + first * size - begin)});
        }
        tree.pass_down(channel, buffer, nullptr, bytes);
      }
    }
  }

  std::uint64_t balance_ = 0;
  Array<Group> groups_;
  Array<Gradient> gradients_;
  Array<std::byte> host_buffer_;
};

}  // namespace shardwise::detail
