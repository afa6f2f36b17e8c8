// A back end without its type, so that operations can be plain functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "../core/array.hpp"
#include "../core/rank_group.hpp"
#include "../core/sort.hpp"
#include "backend.hpp"

namespace shardwise::detail {

/// Moves bytes of one device. Whatever the back end throws comes out as a `MeshFailure`.
class Channel {
 public:
  Channel(int rank, int size) : rank_(rank), size_(size) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  SHARDWISE_COLD virtual ~Channel() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[gnu::noinline]] void exchange(std::span<const Send> sends, std::span<const Receive> receives,
                                  const ExchangeOptions& options = {}) {
    if (!sends.empty() || !receives.empty()) return as_mesh_failure([&] { do_exchange(sends, receives, options); });
    if (options.meanwhile) options.meanwhile();
  }

  /// For records and other small values.
  [[gnu::noinline]] void all_gather(const void* mine, void* all, std::size_t bytes) {
    as_mesh_failure([&] { do_all_gather(mine, all, bytes); });
  }

  template <class T>
  Array<T> all_gather(const T& mine) {
    Array<T> all;
    all_gather(&mine, all.resize(size_), sizeof(T));
    return all;
  }

  /// Whether the back end has this collective and, unless it sums, whether it is as fast as an exchange.
  [[nodiscard]] virtual bool offers(const NativeCollective& call) const = 0;

  void run(const NativeCollective& call) {
    as_mesh_failure([&] { do_run(call); });
  }

  /// Host memory for incoming records, kept between calls.
  std::byte* inbox(std::size_t bytes) { return inbox_.resize(bytes); }

  [[nodiscard]] virtual std::size_t round_bytes() const = 0;
  /// Whether transfers go on while `ExchangeOptions::meanwhile` runs.
  [[nodiscard]] virtual bool overlaps() const = 0;
  /// Whether a thread of ours may use one of its subgroups.
  [[nodiscard]] virtual bool allows_threads() const = 0;
  virtual void announce(const char* operation) = 0;
  /// Collective. One block of memory that all ranks can address, or null on all of them if the back end has none.
  virtual std::shared_ptr<std::byte> shared_memory(std::size_t bytes) = 0;

  /// Aborts its subgroups too.
  SHARDWISE_COLD void abort() noexcept {
    do_abort();
    for_each_subgroup([](Channel& subgroup) { subgroup.abort(); });
  }

  /// A channel may span only some of the mesh's ranks. It numbers them from 0, in the same order.
  [[nodiscard]] int mesh_rank(int member) const { return mesh_ranks_.empty() ? member : mesh_ranks_[member]; }
  [[nodiscard]] int member(int mesh_rank) const {
    return mesh_ranks_.empty() ? mesh_rank : index_among(mesh_ranks_, mesh_rank);
  }

  void number_like(const Channel& other) {
    for (const int rank : other.mesh_ranks_) mesh_ranks_.push_back(rank);
  }

  /// The same back end for some of its ranks. It does not communicate.
  std::shared_ptr<Channel> restricted_to(const RankGroup& group) {
    return numbered(make_subset(members_of(group)), group);
  }

  enum class Purpose : std::uint8_t { calls, plans };

  /// A communicator of the group's own, or null if the back end has none. The first call for a group and a purpose is
  /// collective over that group. On CUDA, one for plans has its own stream.
  SHARDWISE_COLD std::shared_ptr<Channel> subgroup(const RankGroup& group, Purpose purpose = Purpose::calls) {
    if (auto known = find_subgroup(group, purpose)) return known;
    std::shared_ptr<Channel> made = new_subgroup(group, purpose);
    if (made) subgroups_.push_back({group.id(), purpose, made});
    return made;
  }

  /// The same, but each call makes another communicator, which lasts only as long as the caller keeps it.
  SHARDWISE_COLD std::shared_ptr<Channel> new_subgroup(const RankGroup& group, Purpose purpose) {
    std::shared_ptr<Channel> made;
    as_mesh_failure([&] { made = make_subgroup(members_of(group), purpose); });
    std::erase_if(all_subgroups_, [](const std::weak_ptr<Channel>& subgroup) { return subgroup.expired(); });
    if (made) all_subgroups_.push_back(numbered(made, group));
    return made;
  }

  /// Null unless `subgroup` has made it.
  [[nodiscard]] std::shared_ptr<Channel> find_subgroup(const RankGroup& group, Purpose purpose = Purpose::calls) const {
    for (const Subgroup& known : subgroups_) {
      if (known.id == group.id() && known.purpose == purpose) return known.channel;
    }
    return nullptr;
  }

  /// What `subgroup` makes, for ascending ranks of this channel.
  virtual std::shared_ptr<Channel> make_subgroup(std::span<const int> members, Purpose purpose) = 0;

 protected:
  void for_each_subgroup(FunctionRef<void(Channel&)> visit) const {
    for (const std::weak_ptr<Channel>& subgroup : all_subgroups_) {
      if (const auto alive = subgroup.lock()) visit(*alive);
    }
  }

 private:
  struct Subgroup {
    std::uint64_t id;
    Purpose purpose;
    std::shared_ptr<Channel> channel;
  };

  virtual void do_exchange(std::span<const Send> sends, std::span<const Receive> receives,
                           const ExchangeOptions& options) = 0;
  virtual void do_all_gather(const void* mine, void* all, std::size_t bytes) = 0;
  virtual void do_run(const NativeCollective& call) = 0;
  virtual void do_abort() noexcept = 0;
  virtual std::shared_ptr<Channel> make_subset(std::span<const int> members) = 0;

  template <class Call>
  static void as_mesh_failure(const Call& call) {
    try {
      call();
    } catch (const std::exception& error) {
      throw MeshFailure(reason_of(error));
    }
  }

  /// In this channel's numbers, ascending.
  [[nodiscard]] SHARDWISE_COLD Array<int> members_of(const RankGroup& group) const {
    const auto count = static_cast<std::size_t>(group.size());
    Array<KeyedIndex> order;
    order.resize(2 * count);
    for (int i = 0; i < group.size(); ++i) order[i] = {static_cast<std::uint64_t>(group.rank_of(i)), i};
    sort_by_key({order.data(), count}, order.data() + count);
    Array<int> members;
    for (std::size_t i = 0; i < count; ++i) members.push_back(member(static_cast<int>(order[i].key)));
    return members;
  }

  [[nodiscard]] SHARDWISE_COLD std::shared_ptr<Channel> numbered(std::shared_ptr<Channel> child,
                                                                 const RankGroup& group) const {
    for (const int own : members_of(group)) child->mesh_ranks_.push_back(mesh_rank(own));
    return child;
  }

  int rank_;
  int size_;
  Array<std::byte> inbox_;
  Array<int> mesh_ranks_;  // empty if it spans them all
  std::vector<Subgroup> subgroups_;
  std::vector<std::weak_ptr<Channel>> all_subgroups_;  // those too that `new_subgroup` made for others to keep
};

/// A channel for device memory, which only enqueues.
class CudaChannel : public Channel, public WorkStream {
 public:
  using Channel::Channel;

  /// Waits, within the time-out, for whatever it or its subgroups have pending.
  void drain() {
    do_drain();
    for_each_subgroup([](Channel& subgroup) { static_cast<CudaChannel&>(subgroup).drain(); });
  }

  virtual int select(int gpu) = 0;
  virtual MemoryLocation locate(const void* pointer) = 0;
  /// A new channel that carries host bytes over this one.
  virtual std::shared_ptr<Channel> make_staged() = 0;

 private:
  virtual void do_drain() = 0;
};

}  // namespace shardwise::detail
