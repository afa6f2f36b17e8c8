// Finds `Partial` views whose buffers still hold the result of a reduction in place, and so are partial no longer.
//
// A mesh remembers a few elements of each such result. If they are unchanged on all ranks, nobody has refilled it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../comm/fold.hpp"
#include "../core/storage.hpp"
#include "../kernels/cpu/local.hpp"
#include "checked_list.hpp"

namespace shardwise::detail {

/// For each of a block's equal windows, a hash of its first element that is finite and not zero, or else 0. Zeros and
/// infinities are left out because they are their own sums.
struct Samples {
  static constexpr int windows = 16;
  std::uint64_t of_window[windows];

  [[nodiscard]] int count() const {
    int found = 0;
    for (const std::uint64_t sample : of_window) found += sample != 0 ? 1 : 0;
    return found;
  }

  bool operator==(const Samples&) const = default;
};

template <class T>
struct TakeSample {
  const BitsOf<T>* data;
  Strides strides;
  std::int64_t count;
  std::int64_t longest_search;
  Samples* out;

  SHARDWISE_HD void operator()(std::int64_t window) const {
    const std::int64_t length = ceil_div(count, Samples::windows);
    const std::int64_t end = smaller(count, window * length + smaller(length, longest_search));
    out->of_window[window] = 0;
    for (std::int64_t i = past_zeros(window * length, end); i < end; ++i) {
      const BitsOf<T> bits = data[strides.offset_of(i)];
      const BitsOf<T> size = scalar::without_sign<T>(bits);
      if (size == 0 || size >= narrow_bits<T>(infinity_bits)) continue;
      out->of_window[window] = hash_of(i, bits) | 1;
      return;
    }
  }

  /// Sparse gradients have long runs of zeros, which this skips a vector at a time.
  [[nodiscard]] SHARDWISE_HD std::int64_t past_zeros(std::int64_t i, std::int64_t end) const {
    constexpr int step = 64;
    for (BitsOf<T> any = 0; strides.run() == count && i + step <= end; i += step) {
      for (int k = 0; k < step; ++k) any |= data[i + k];
      if (any != 0) break;
    }
    return i;
  }
};

/// How one device samples one element type.
struct Sampler {
  void (*take)(const ViewData&, Samples*, CudaStream);
  Storage (*allocate)(std::size_t, CudaStream);
  void (*order)(CudaStream, CudaStream);

  template <class Device, class T>
  static Sampler of() {
    constexpr bool on_host = std::is_same_v<Device, Cpu>;
    const auto take = [](const ViewData& view, Samples* out, CudaStream stream) {
      // One GPU thread would take too long over a large window of zeros.
      const TakeSample<T> work{static_cast<const BitsOf<T>*>(view.memory.data), view.local.in_memory_order(),
                               view.count, on_host ? view.count : 64, out};
      Local<Device>::for_each(Samples::windows, 0, work, {{}, stream});
    };
    if constexpr (on_host) {
      return {take, Local<Device>::allocate, Local<Device>::order};
    } else {
      return {take, Local<Device>::allocate_pinned, Local<Device>::order};
    }
  }
};

class ReducedBuffers {
 public:
  static ReducedBuffers& of(MeshState& mesh) { return mesh.root().scratch.get<ReducedBuffers>(); }

  /// Follows a reduction in place. On CUDA it only enqueues.
  void remember(const ViewData& view, const Sampler& sampler, CudaStream stream) {
    if (view.count == 0) return;
    Side& side = sides_[view.memory.on_cuda ? 1 : 0];
    if (!side.samples) {
      side.samples = sampler.allocate((slots + 1) * sizeof(Samples), stream);
      side.buffers.assign(slots, {});
    }
    side.buffers[slot_of(view)] = {key_of(view), sampler};
    sampler.take(view, side.at(slot_of(view)), stream);
  }

  /// Looks at this rank's `Partial` tensors. Returns whether any seems not to have been refilled. Those on a GPU take a
  /// wait, so they are looked at only if `cuda` is not null.
  bool any_unchanged(const CheckedList& tensors, CudaChannel* cuda) {
    findings_.clear();
    bool any = false;
    for (int i = 0; tensors.has_partials && i < tensors.states.size(); ++i) {
      const ListPosition pending = tensors.states[i].pending;
      const Entry& entry = tensors.entries()[i];
      if (pending.sharing < 0 || entry.position.is_overwritten) continue;
      const int unchanged = unchanged_samples(*entry.view, cuda);
      // A few numbers, such as counts, may well equal their last sums by chance.
      const bool suspect = unchanged >= (entry.position.is_gradient ? 1 : 4);
      findings_.push_back(
          {hash_of(tensors.sharings.listing_of(pending).ranks.id(), pending.ordinal) >> 1, i, suspect, unchanged < 0});
      any |= suspect;
    }
    return any;
  }

  /// Collective, if `any_unchanged` was true on any rank. Throws if none of a suspect's holders has changed it.
  SHARDWISE_COLD void refuse_unchanged(Channel& channel, const CheckedList& tensors, const char* operation) const {
    for (std::uint64_t from = 0;;) {
      std::uint64_t key = UINT64_MAX;
      for (const Finding& finding : findings_)
        key = finding.suspect && finding.key >= from ? smaller(key, finding.key) : key;
      fold(&channel, key, [](std::uint64_t& least, std::uint64_t next) { least = smaller(least, next); });
      if (key == UINT64_MAX) return;
      from = key + 1;
      const Finding* mine = nullptr;
      for (const Finding& finding : findings_) mine = finding.key == key ? &finding : mine;
      bool changed = mine != nullptr && mine->changed;
      fold(&channel, changed, [](bool& any, bool next) { any |= next; });
      if (changed) continue;
      fail_together(channel,
                    text({operation,
                          ": a Partial tensor still holds the result of its reduction in place, so nothing was "
                          "changed. Use the view that all_reduce or reduce_scatter returned, or refill the buffer:"}),
                    mine != nullptr ? tensors.entries()[mine->entry].label() : std::string());
    }
  }

 private:
  /// A buffer takes the slot of any earlier one with the same hash, so the memory is fixed and graphs may write to it.
  static constexpr int slots = 1024;

  struct Buffer {
    std::uint64_t key = 0;
    Sampler sampler{};
  };

  struct Side {
    Array<Buffer> buffers;
    Storage samples;  // one for each slot, and a spare one

    [[nodiscard]] Samples* at(int slot) const { return static_cast<Samples*>(samples.get()) + slot; }
  };

  struct Finding {
    std::uint64_t key;  // the same on the ranks whose values add up
    int entry;
    bool suspect;
    bool changed;
  };

  static std::uint64_t key_of(const ViewData& view) {
    return hash_of(reinterpret_cast<std::uintptr_t>(view.memory.data), view.count, view.memory.type);
  }

  static int slot_of(const ViewData& view) { return static_cast<int>(key_of(view) % slots); }

  /// -1 if any has changed, or if there are none to compare with.
  int unchanged_samples(const ViewData& view, CudaChannel* cuda) const {
    const bool on_cuda = view.memory.on_cuda;
    const Side& side = sides_[on_cuda ? 1 : 0];
    if (side.buffers.empty() || side.buffers[slot_of(view)].key != key_of(view) || (on_cuda && cuda == nullptr))
      return -1;
    const Sampler& sampler = side.buffers[slot_of(view)].sampler;
    CudaStream stream = on_cuda ? cuda->stream() : nullptr;
    sampler.order(view.memory.stream, stream);
    sampler.take(view, side.at(slots), stream);
    if (on_cuda) cuda->wait();
    return *side.at(slots) == *side.at(slot_of(view)) ? side.at(slots)->count() : -1;
  }

  Side sides_[2];  // on the host, and on CUDA
  Array<Finding> findings_;
};

}  // namespace shardwise::detail
