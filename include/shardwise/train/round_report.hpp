// What each rank of a data-parallel step says at the end of a round, beside the call's signature.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "../comm/mesh_state.hpp"
#include "../core/bits.hpp"

namespace shardwise::detail {

/// Lets ranks tell when they step two `DataParallel`s in different orders. Until they have agreed on a number for one,
/// they go by the order in which the mesh's objects were made.
class ParallelIdentity {
 public:
  explicit ParallelIdentity(MeshState& mesh) {
    Tokens& all = mesh.scratch.get<Unnumbered>().tokens;
    std::erase_if(all, is_gone);
    older_ = all;
    all.push_back(token_);
  }

  /// No other object in this process has it.
  const std::uint64_t local_number = ++objects_made;

  /// The same on all ranks. It is 0 until they have agreed on a list.
  [[nodiscard]] std::uint64_t number() const { return number_; }

  [[nodiscard]] std::uint64_t older_unnumbered() const {
    return older_.size() - static_cast<std::size_t>(std::ranges::count_if(older_, is_gone));
  }

  [[nodiscard]] std::uint64_t hash() const { return hash_of(number_, older_unnumbered()); }

  void take_number(std::uint64_t of_first_rank) {
    if (number_ == 0) number_ = of_first_rank;
    token_.reset();
    older_.clear();
  }

 private:
  using Tokens = std::vector<std::weak_ptr<char>>;

  struct Unnumbered {
    Tokens tokens;
  };

  static bool is_gone(const std::weak_ptr<char>& token) { return token.expired(); }

  static inline std::atomic<std::uint64_t> objects_made = 0;

  std::uint64_t number_ = 0;
  std::shared_ptr<char> token_ = std::make_shared<char>();
  Tokens older_;
};

struct RoundReport {
  enum Flag : std::uint8_t { list_changed = 1, ends_step = 2, has_idle = 4, in_other_object = 8, in_other_call = 16 };

  std::uint64_t mark = 0x74726f7065526e52;  // a rank in another kind of call sends something else in its place
  std::uint64_t object = 0;                 // the hash of its `ParallelIdentity`
  std::uint64_t local_number = 0;           // the first rank's is kept
  std::uint64_t weights = 0;                // sums to zero if some elements of the weights are equal between replicas
  std::uint64_t started_buckets = 0;        // the most on any rank
  std::uint64_t flags = 0;

  [[nodiscard]] bool has(Flag flag) const { return (flags & flag) != 0; }
  void set(Flag flag, bool on) { flags |= on ? flag : 0; }

  /// Whether all ranks are ending a round of one object.
  [[nodiscard]] bool is_together() const { return !has(in_other_object) && !has(in_other_call); }

  static RoundReport in(const double* payload) {
    RoundReport report;
    std::memcpy(static_cast<void*>(&report), payload, sizeof report);
    return report;
  }

  static void add(double* total, const double* next) {
    RoundReport sum = in(total);
    const RoundReport other = in(next);
    sum.weights += other.weights;
    sum.started_buckets = larger(sum.started_buckets, other.started_buckets);
    sum.flags |= other.flags;
    sum.set(in_other_object, sum.object != other.object);
    sum.set(in_other_call, sum.mark != other.mark);
    std::memcpy(total, &sum, sizeof sum);
  }
};

}  // namespace shardwise::detail
