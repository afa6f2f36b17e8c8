// The gathers, prefetches and reductions of a `ShardedParams` without their types, and the copies of an offloaded one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "prefetch.hpp"

namespace shardwise::detail {

inline constexpr const char* of_another_set = " belongs to another set";

/// One parameter in a call's list.
struct ShardMove {
  ShardSlot* slot = nullptr;  // null for a parameter of another set
  /// The master weights in a gather, and their gradient in a reduction.
  const ViewData* shard = nullptr;
  const ViewData* source = nullptr;
  std::span<const PlacementInfo> target;
  MoveGroup kind;
  ShardsDiffer differ_on_gpu = nullptr;
};

class ShardTraffic {
 public:
  /// `device` computes. If `offloaded`, that is a GPU and the shards are on the host.
  ShardTraffic(std::shared_ptr<MeshState> mesh, const Grid& grid, const DeviceOperations& device, bool offloaded)
      : mesh_(std::move(mesh)), grid_(grid), device_(device), offloaded_(offloaded) {
    const OnMeshGpu selected(mesh_->cuda.get());
    if (device.on_cuda) stream_ = mesh_->cuda->stream();
    if (!offloaded) return;
    upload_ = device.make_stream();
    download_ = device.make_stream();
    mesh_->add_offload_stream(download_stream(), device.order);
  }

  ShardTraffic(const ShardTraffic&) = delete;
  ShardTraffic& operator=(const ShardTraffic&) = delete;

  ~ShardTraffic() {
    if (offloaded_) mesh_->forget_offload_stream(download_stream());
  }

  [[nodiscard]] CudaStream stream() const { return stream_; }

  /// Collective. Returns a tensor for each entry.
  [[gnu::noinline]] std::vector<NewTensor> gather(std::span<const ShardMove> listed) {
    const OnMeshGpu selected(mesh_->cuda.get());
    std::vector<NewTensor> moved;
    while (!gather_the_rest(listed, moved)) take_prefetched(listed);
    std::vector<NewTensor> wholes;
    wholes.reserve(listed.size());
    auto next = moved.begin();
    for (const auto& early : take_prefetched(listed)) wholes.push_back(std::move(early ? early->whole : *next++));
    return wholes;
  }

  /// Collective. It passes over parameters that have a prefetch already.
  [[gnu::noinline]] void prefetch(std::span<const ShardMove> listed) {
    const OnMeshGpu selected(mesh_->cuda.get());
    std::vector<std::pair<const ShardMove*, std::unique_ptr<Prefetched>>> made;
    const PlanCall made_by{.operation = "params.prefetch", .agreed = which_prefetched(listed), .runs_once = true};
    auto plan =
        std::make_unique<PlanState>(mesh_, grid_, device_, made_by, [&](CollectiveCall& call, MoveLists& lists) {
          begin_list(call, lists, listed, false);
          for (const ShardMove& one : listed) {
            if (is_repeat(one) || one.slot->prefetched) continue;
            const Prefetched& early = *made.emplace_back(&one, make_room(one)).second;
            ViewData block = local_view_under(early.whole.data, one.source->placements);
            block.name = one.source->name;
            if (offloaded_) block.memory.stream = upload_stream();
            add(lists, one, *lists.made.keep(block), early.whole.data);
          }
          check_mixed_moves(call, lists);
        });
    if (made.empty()) return;
    mesh_->run_beside_plans(made_by.operation, [&] {
      Array<const ViewData*> shards;
      for (const auto& [one, early] : made) {
        fill_own_block(*one->source, *early);
        early->place = shards.size() / 2;
        shards.push_back(one->shard);
        shards.push_back(one->source);
      }
      const auto run = std::make_shared<Prefetch>(*mesh_, std::move(plan), shards);
      for (auto& [one, early] : made) {
        early->run = run;
        one->slot->prefetched = std::move(early);
      }
    });
  }

  /// Collective. Returns a sum for each entry, or none if the sums went straight into the gradients' shards.
  [[gnu::noinline]] std::vector<NewTensor> reduce(std::span<const ShardMove> listed, bool paired, bool accumulates) {
    std::vector<NewTensor> sums;
    collectively(*mesh_, grid_, "reduce_grad", [&](CollectiveCall& call) {
      MoveLists& lists = MoveLists::of(call.state);
      call.agree({{"accumulate", accumulates}}, [&] {
        if (!paired) fail({"the lists of parameters and of gradients differ in length"});
        begin_list(call, lists, listed, true);
        const bool is_direct = !offloaded_ && !accumulates;
        sums.reserve(is_direct ? 0 : listed.size());
        for (const ShardMove& one : listed) {
          if (is_repeat(one)) fail({label_of(*one.shard), " is listed twice; add its gradients first"});
          add(lists, one, *one.source, is_direct ? *one.shard : sums.emplace_back(allocated(*one.shard, stream_)).data);
        }
        check_mixed_moves(call, lists);
      });
      run_mixed_moves(call, lists);
    });
    return sums;
  }

  /// An earlier gather or prefetch may still be reading the host's shards.
  void await_uploads() {
    if (!offloaded_) return;
    mesh_->run("set", [&] {
      device_.order(upload_stream(), stream_);
      mesh_->await_cuda();
    });
  }

  /// An offloaded gradient may be uploaded only after its own download, and after any clip of it.
  NewTensor earlier_gradient(const ViewData& grad) {
    device_.order(stream_, download_stream());
    return uploaded(grad, download_stream());
  }

  /// Returns the stream on which it copies `sum` to the host.
  CudaStream download(const ViewData& grad, const ViewData& sum) {
    device_.order(stream_, download_stream());
    device_.copy(grad.memory.data, sum.memory.data, bytes_of(sum), download_stream());
    return download_stream();
  }

 private:
  /// Gathers what has no prefetch. Returns false, and moves nothing, if a prefetch is out of date on any rank.
  bool gather_the_rest(std::span<const ShardMove> listed, std::vector<NewTensor>& moved) {
    return collectively(*mesh_, grid_, "params.gather", [&](CollectiveCall& call) {
      MoveLists& lists = MoveLists::of(call.state);
      std::vector<NewTensor> uploads;
      // A plan's failure must end the mesh, so this comes before the checks.
      for (const ShardMove& one : listed) {
        if (one.slot != nullptr && one.slot->prefetched) one.slot->prefetched->run->wait();
      }
      const auto prepare = [&] {
        begin_list(call, lists, listed, false);
        moved.clear();
        moved.reserve(listed.size());
        uploads.reserve(offloaded_ ? listed.size() : 0);
        for (const ShardMove& one : listed) {
          if (!is_repeat(one) && one.slot->prefetched) {
            call.add(*one.shard, 0);  // so that the ranks compare these too
            if (one.slot->prefetched->is_outdated(*one.source)) call.payload()[0] = 1;
            continue;
          }
          add(lists, one, offloaded_ ? uploads.emplace_back(uploaded(*one.source, upload_stream())).data : *one.source,
              moved.emplace_back(allocated(frame_like(*one.source, one.target), stream_)).data);
        }
        check_mixed_moves(call, lists);
      };
      call.agree({which_prefetched(listed)}, prepare, [](double* total, const double* next) { total[0] += next[0]; });
      if (call.payload()[0] > 0) return false;
      run_mixed_moves(call, lists);
      return true;
    });
  }

  /// Returns null for each entry that has none.
  static std::vector<std::unique_ptr<Prefetched>> take_prefetched(std::span<const ShardMove> listed) {
    std::vector<std::unique_ptr<Prefetched>> taken;
    taken.reserve(listed.size());
    for (const ShardMove& one : listed) taken.push_back(one.slot->take_prefetched());
    for (const auto& early : taken) {
      if (early) early->run->update();
    }
    return taken;
  }

  static NamedValue which_prefetched(std::span<const ShardMove> listed) {
    std::uint64_t hash = 0;
    for (std::size_t i = 0; i < listed.size(); ++i) {
      if (listed[i].slot != nullptr && listed[i].slot->prefetched) hash = mix(hash, i + 1);
    }
    return {"hash of the places of prefetched parameters", hash};
  }

  /// Checks the set's own side of a list.
  void begin_list(CollectiveCall& call, MoveLists& lists, std::span<const ShardMove> listed, bool writes) {
    lists.start_with([](Array<const ViewData*>& /*sources*/) {});
    ++lists_begun_;
    for (const ShardMove& one : listed) {
      require_sound(*one.shard);
      if (one.slot == nullptr) fail({label_of(*one.shard), of_another_set});
      const PlansInFlight& in_flight = PlansInFlight::of(call.state);
      in_flight.check(*one.shard, writes, call.problems());
      if (one.source->is_stale != nullptr) in_flight.check(*one.source, false, call.problems());
    }
  }

  /// Call it once for each entry, in order.
  bool is_repeat(const ShardMove& one) const {
    return std::exchange(one.slot->latest_list, lists_begun_) == lists_begun_;
  }

  static void add(MoveLists& lists, const ShardMove& one, const ViewData& source, const ViewData& target) {
    lists.sources.push_back(&source);
    lists.targets.push_back(&target);
    lists.groups.push_back(one.kind);
  }

  [[nodiscard]] std::unique_ptr<Prefetched> make_room(const ShardMove& one) const {
    // Memory from the mesh's stream would make the upload wait for the work that it is to overlap.
    NewTensor whole = allocated(frame_like(*one.source, one.target), offloaded_ ? upload_stream() : stream_);
    hand_over(whole);
    NewTensor sent{local_view_under(whole.data, one.source->placements)};
    if (offloaded_ && one.source->is_stale == nullptr)
      sent.storage = allocate_for(sent.data, Local<Cpu>::allocate, nullptr, false);
    return std::make_unique<Prefetched>(Prefetched{std::move(whole), std::move(sent), one.differ_on_gpu});
  }

  /// The block is dense, since the set's axis splits the first dimension innermost.
  void fill_own_block(const ViewData& shard, const Prefetched& early) const {
    if (shard.count == 0) return;
    const void* from = shard.memory.data;
    if (early.sent.storage) from = std::memcpy(early.sent.data.memory.data, from, bytes_of(shard));
    device_.copy(align(early.whole.data, shifted(0), shard).data, from, bytes_of(shard),
                 offloaded_ ? upload_stream() : stream_);
  }

  [[nodiscard]] NewTensor allocated(ViewData frame, CudaStream stream) const {
    NewTensor tensor{std::move(frame)};
    tensor.storage = allocate_for(tensor.data, device_.allocate, stream, device_.on_cuda);
    return tensor;
  }

  /// Copies a shard on `copier`, and hands it to the mesh's stream.
  [[nodiscard]] NewTensor uploaded(const ViewData& shard, CudaStream copier) const {
    NewTensor tensor = allocated(shard, copier);
    device_.copy(tensor.data.memory.data, shard.memory.data, bytes_of(shard), copier);
    device_.order(copier, stream_);
    hand_over(tensor);
    return tensor;
  }

  void hand_over(NewTensor& tensor) const { tensor.data.memory.stream = tensor.storage.get_deleter().stream = stream_; }

  static std::size_t bytes_of(const ViewData& view) { return view.count * size_of(view.memory.type); }
  [[nodiscard]] CudaStream upload_stream() const { return static_cast<CudaStream>(upload_.get()); }
  [[nodiscard]] CudaStream download_stream() const { return static_cast<CudaStream>(download_.get()); }

  std::shared_ptr<MeshState> mesh_;
  Grid grid_;
  const DeviceOperations& device_;
  bool offloaded_;
  CudaStream stream_ = nullptr;
  Storage upload_;
  Storage download_;
  std::uint64_t lists_begun_ = 0;
};

}  // namespace shardwise::detail
