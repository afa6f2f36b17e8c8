// Parameters of one group, kind and device, and the pass that updates them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "../math/operands.hpp"

namespace shardwise::detail {

/// Views of the arrays that one parameter's update touches: the parameter, its gradient, its copy and its state.
class ParameterViews {
 public:
  /// Throws unless all have the parameter's elements. `copy` is null if there is no 16-bit copy.
  ParameterViews(std::string_view name, const ViewData& parameter, const ViewData& gradient,
                 const ViewData* copy = nullptr) {
    name_and_check(set(UpdateOperands::param, parameter), text({name}), parameter);
    name_and_check(set(UpdateOperands::grad, gradient), text({name, ".grad"}), parameter);
    if (copy != nullptr) name_and_check(set(UpdateOperands::copy, *copy), text({name, ".copy"}), parameter);
  }
  ParameterViews(const ParameterViews&) = delete;

  ViewData& set(int index, const ViewData& view) {
    ViewData& kept = views_[index].emplace(view);
    pointers_[index] = &kept;
    return kept;
  }

  /// In the order of `UpdateOperands`, and null for an array that is not used.
  [[nodiscard]] std::span<const ViewData* const> all() const { return pointers_; }

 private:
  /// Of two plain tensors, one may be flat.
  static void name_and_check(ViewData& view, std::string name, const ViewData& parameter) {
    view.name = std::move(name);
    if (const char* defect = view.defect()) fail({label_of(view), " ", defect});
    const bool flat =
        view.placements.empty() && (view.local.dims == 1 || parameter.local.dims == 1) && view.count == parameter.count;
    const bool same = view.shape == parameter.shape && view.offset == parameter.offset &&
                      view.count == parameter.count && view.stages == parameter.stages;
    if (!flat && !same) fail({label_of(view), " should have the shape and block of ", label_of(parameter)});
  }

  std::optional<ViewData> views_[UpdateOperands::count];
  const ViewData* pointers_[UpdateOperands::count] = {};
};

/// How one kind of parameter is updated on one device.
struct UpdateKernels {
  bool (*on_host)(const UpdateSettings&, const SplitScale&, const UpdateOperands&, std::int64_t) = nullptr;
  void (*on_cuda)(const UpdateList&, const UpdateSettings&, const UpdateSettings*, int, CudaStream) = nullptr;
  int (*count_blocks)() = nullptr;
  Storage (*allocate_pinned)(std::size_t, CudaStream) = nullptr;
  Storage (*allocate_on_gpu)(std::size_t) = nullptr;
  void (*enqueue_copy)(void*, const void*, std::size_t, CudaStream) = nullptr;
  void (*wait)(CudaStream) = nullptr;
  bool has_f16 = false;
  int sizes[UpdateOperands::count] = {};  // 0 for an array that is not used

  template <class Device, class Kind>
  static UpdateKernels of() {
    UpdateKernels kernels{.has_f16 = Kind::has_f16,
                          .sizes = {sizeof(typename Kind::Param), sizeof(typename Kind::Grad),
                                    std::is_void_v<typename Kind::Narrow> ? 0 : 2}};
    for (int s = 0; s < Kind::states; ++s) kernels.sizes[UpdateOperands::state + s] = sizeof(typename Kind::State);
    if constexpr (std::is_same_v<Device, Cpu>) {
      kernels.on_host = SHARDWISE_DISPATCH(update_run<Kind>);
    } else {
      kernels.on_cuda = Local<Device>::template update<Kind>;
      kernels.count_blocks = Local<Device>::template update_blocks<Kind>;
      kernels.allocate_pinned = Local<Device>::allocate_pinned;
      kernels.allocate_on_gpu = Local<Device>::allocate_lasting;
      kernels.wait = Local<Device>::wait;
      kernels.enqueue_copy = Local<Device>::enqueue_copy;
    }
    return kernels;
  }

  bool operator==(const UpdateKernels&) const = default;
};

/// One parameter's arrays, before it has a place in a batch.
struct ParameterPiece {
  UpdatePiece piece;
  /// If not null, where the parameter's own scale is kept. It replaces the clip group's in a step that has such scales.
  const double* own_scale = nullptr;
  Strides strides[UpdatePiece::stride_count];

  /// One view for each array, null where it is not used.
  ParameterPiece(std::span<const ViewData* const> views, std::uint64_t rounding_key) {
    const ViewData& parameter = *views[0];
    piece.count = parameter.count;
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i] == nullptr) continue;
      piece.operands.at[i] = views[i]->memory.data;
      if (i < UpdatePiece::may_be_strided && views[i]->strided) set(static_cast<int>(i), views[i]->local.merged());
    }
    Strides in_whole = parameter.local;
    std::int64_t stride = 1;
    for (int dim = in_whole.dims - 1; dim >= 0; stride *= parameter.shape[dim--]) {
      in_whole.stride[dim] = stride;
      rounding_key += (parameter.offset[dim] + (dim == 0 ? parameter.slice.offset : 0)) * stride;
    }
    piece.operands.counter = static_cast<std::uint32_t>(rounding_key);
    const auto is_narrow = [&](int i) { return views[i] != nullptr && size_of(views[i]->memory.type) == 2; };
    if (piece.count > 0 && (is_narrow(UpdateOperands::param) || is_narrow(UpdateOperands::state)) &&
        !in_whole.merged().dense())
      set(UpdatePiece::in_whole_tensor, in_whole.merged());
  }

 private:
  void set(int index, const Strides& value) {
    piece.strides[index] = index;
    strides[index] = value;
  }
};

/// What the parameters of one batch have in common.
struct BatchKey {
  int group;
  int clip_group;
  UpdateKernels kernels;
  CudaStream stream;
  BatchTraits traits;
  double missed_steps = 0;  // of the optimizer's

  bool operator==(const BatchKey&) const = default;
};

class UpdateBatch {
 public:
  explicit UpdateBatch(const BatchKey& of_all) : key(of_all) {}

  BatchKey key;
  UpdateSettings settings;
  bool uses_own_scales = false;

  [[nodiscard]] bool on_host() const { return key.kernels.on_host != nullptr; }

  /// For `run_batches`. A `DataParallel` updates its parameters on the host itself, part by part as it sends them.
  [[nodiscard]] bool has_work() const {
    if (settings.skips) return settings.zeroes_gradients;
    return !key.traits.has_custom_update && !(on_host() && key.traits.is_data_parallel);
  }

  /// Returns the parameter's place in the batch, or -1 if it is empty.
  int add(const ParameterPiece& parameter) {
    if (parameter.piece.count == 0) return -1;
    UpdatePiece& piece = pieces_.push_back(parameter.piece);
    own_scales_.push_back(parameter.own_scale);
    piece.start = tiles_;
    for (int& index : piece.strides) {
      if (index >= 0) strides_.push_back(parameter.strides[std::exchange(index, strides_.size())]);
    }
    tiles_ += ceil_div(piece.count, UpdatePiece::tile);
    return pieces_.size() - 1;
  }

  /// Does all that can fail before a step writes anything. It does not wait for the GPU.
  void prepare() {
    if (on_host() || resident_ || pieces_.empty()) return;
    staged_ = key.kernels.allocate_pinned(list_bytes() + pieces_.size() * sizeof(SplitScale) + 1, nullptr);
    *flag_for_gpu() = false;
    auto* pieces = static_cast<UpdatePiece*>(staged_.get());
    std::memcpy(pieces, pieces_.data(), pieces_.size() * sizeof(UpdatePiece));
    if (!strides_.empty())
      std::memcpy(static_cast<void*>(pieces + pieces_.size()), strides_.data(), strides_.size() * sizeof(Strides));
    blocks_ = key.kernels.count_blocks();
    resident_ = key.kernels.allocate_on_gpu(list_bytes());
  }

  /// Copies a prepared list to the GPU, unless it is there. The stream is not being captured.
  void upload(CudaStream stream) {
    if (resident_ && !std::exchange(uploaded_, true))
      key.kernels.enqueue_copy(resident_.get(), staged_.get(), list_bytes(), stream);
  }

  /// `live` is in device memory, and replaces `settings` unless it is null.
  void enqueue(const UpdateSettings* live, CudaStream stream) const {
    if (!resident_) return;
    const auto* pieces = static_cast<const UpdatePiece*>(resident_.get());
    // The step that has these scales has waited for its norm, and so for the update that read the last ones.
    for (int i = 0; uses_own_scales && i < pieces_.size(); ++i) scales_for_gpu()[i] = SplitScale::of(*own_scales_[i]);
    key.kernels.on_cuda({.pieces = pieces,
                         .strides = reinterpret_cast<const Strides*>(pieces + pieces_.size()),
                         .count = pieces_.size(),
                         .tiles = tiles_,
                         .scales = uses_own_scales ? scales_for_gpu() : nullptr,
                         .saturated = flag_for_gpu()},
                        settings, live, blocks_, stream);
  }

  /// Whether any element has saturated since the last call, in the updates that have finished.
  bool take_saturated() {
    bool* flag = resident_ ? flag_for_gpu() : &saturated_on_host_;
    return __atomic_load_n(flag, __ATOMIC_RELAXED) && __atomic_exchange_n(flag, false, __ATOMIC_RELAXED);
  }

  /// About how many bytes the pass touches.
  [[nodiscard]] std::int64_t bytes() const {
    return tiles_ * UpdatePiece::tile * (key.kernels.sizes[0] + key.kernels.sizes[1] + key.kernels.sizes[3]);
  }

  /// One worker's equal share of the host pass.
  void run_share(int worker, int workers) const {
    std::int64_t tile = tiles_ * worker / workers;
    const std::int64_t last = tiles_ * (worker + 1) / workers;
    for (int index = index_at(pieces_.data(), pieces_.size(), tile); tile < last; ++index) {
      const UpdatePiece& piece = pieces_[index];
      run_elements(index, (tile - piece.start) * UpdatePiece::tile,
                   smaller(piece.count, (last - piece.start) * UpdatePiece::tile));
      tile = piece.start + ceil_div(piece.count, UpdatePiece::tile);
    }
  }

  /// Updates the elements [begin, end) of one parameter on the host.
  void run_elements(int index, std::int64_t begin, std::int64_t end) const {
    const UpdatePiece& piece = pieces_[index];
    // Rounding goes by an element's index in the whole tensor, so a run ends where those indices jump.
    const int in_whole = piece.strides[UpdatePiece::in_whole_tensor];
    const std::int64_t run = in_whole >= 0 ? strides_[in_whole].run() : piece.count;
    for (std::int64_t next = 0; begin < end; begin = next) {
      next = smaller(end, begin - begin % run + run);
      run_range(piece, begin, next,
                piece.operands.counter + (in_whole >= 0 ? strides_[in_whole].offset_of(begin) : begin));
    }
  }

 private:
  [[nodiscard]] std::size_t list_bytes() const {
    return pieces_.size() * sizeof(UpdatePiece) + strides_.size() * sizeof(Strides);
  }

  [[nodiscard]] SplitScale* scales_for_gpu() const {
    return reinterpret_cast<SplitScale*>(static_cast<std::byte*>(staged_.get()) + list_bytes());
  }

  [[nodiscard]] bool* flag_for_gpu() const { return reinterpret_cast<bool*>(scales_for_gpu() + pieces_.size()); }

  void run_kernel(const UpdatePiece& piece, const UpdateOperands& arrays, std::int64_t count) const {
    const SplitScale scale = uses_own_scales ? SplitScale::of(*own_scales_[&piece - pieces_.data()]) : settings.scale;
    if (key.kernels.on_host(settings, scale, arrays, count))
      __atomic_store_n(&saturated_on_host_, true, __ATOMIC_RELAXED);
  }

  SHARDWISE_COLD void zero_gradient(const UpdatePiece& piece, std::int64_t begin, std::int64_t end) const {
    const int size = key.kernels.sizes[UpdateOperands::grad];
    const int strides = piece.strides[UpdateOperands::grad];
    auto* data = static_cast<std::byte*>(piece.operands.at[UpdateOperands::grad]);
    if (strides < 0) return void(std::memset(data + begin * size, 0, (end - begin) * size));
    std::byte zeros[UpdatePiece::tile * sizeof(double)] = {};
    for (; begin < end; begin += UpdatePiece::tile)
      transfer(Direction::unpack, data, strides_[strides], size, begin,
               smaller<std::int64_t>(UpdatePiece::tile, end - begin), zeros);
  }

  void run_range(const UpdatePiece& piece, std::int64_t begin, std::int64_t end, std::int64_t counter) const {
    if (settings.skips) return zero_gradient(piece, begin, end);
    const std::int64_t step = SHARDWISE_DISPATCH(formula_step);
    counter -= begin;
    if (piece.strides[0] < 0 && piece.strides[1] < 0 && piece.strides[2] < 0) {
      const std::int64_t whole_steps = (end - begin) & -step;
      UpdateOperands arrays{.counter = static_cast<std::uint32_t>(counter + begin)};
      for (int i = 0; i < UpdateOperands::count; ++i)
        arrays.at[i] = static_cast<std::byte*>(piece.operands.at[i]) + begin * key.kernels.sizes[i];
      run_kernel(piece, arrays, whole_steps);
      begin += whole_steps;
    }
    for (; begin < end; begin += UpdatePiece::tile)
      run_buffered(piece, begin, smaller<std::int64_t>(UpdatePiece::tile, end - begin), step, counter + begin);
  }

  /// Strided elements and ragged ends pass through buffers, so that every element meets the same vector code.
  [[gnu::noinline]] void run_buffered(const UpdatePiece& piece, std::int64_t first, std::int64_t count,
                                      std::int64_t step, std::int64_t counter) const {
    alignas(64) std::byte buffers[UpdateOperands::count][UpdatePiece::tile * sizeof(double)];
    const std::int64_t padded = ceil_div(count, step) * step;
    UpdateOperands arrays{.counter = static_cast<std::uint32_t>(counter)};
    const auto move = [&](Direction direction, int i) {
      const bool strided = i < UpdatePiece::may_be_strided && piece.strides[i] >= 0;
      std::byte* dense = static_cast<std::byte*>(piece.operands.at[i]) + (strided ? 0 : first * key.kernels.sizes[i]);
      if (strided)
        return transfer(direction, piece.operands.at[i], strides_[piece.strides[i]], key.kernels.sizes[i], first, count,
                        buffers[i]);
      const bool packs = direction == Direction::pack;
      std::memcpy(packs ? buffers[i] : dense, packs ? dense : buffers[i], count * key.kernels.sizes[i]);
    };
    for (int i = 0; i < UpdateOperands::count; ++i) {
      if (key.kernels.sizes[i] == 0) continue;
      move(Direction::pack, i);
      std::memset(buffers[i] + count * key.kernels.sizes[i], 0, (padded - count) * key.kernels.sizes[i]);
      arrays.at[i] = buffers[i];
    }
    run_kernel(piece, arrays, padded);
    for (int i = 0; i < UpdateOperands::count; ++i) {
      if (key.kernels.sizes[i] != 0 && (i != UpdateOperands::grad || settings.zeroes_gradients))
        move(Direction::unpack, i);
    }
  }

  Array<UpdatePiece> pieces_;
  Array<Strides> strides_;
  Array<const double*> own_scales_;  // for each piece
  std::int64_t tiles_ = 0;
  Storage staged_;
  Storage resident_;
  bool uploaded_ = false;
  mutable bool saturated_on_host_ = false;
  int blocks_ = 0;
};

/// Runs the batches under their settings. Those on a GPU are enqueued in order with all of `streams`.
inline void run_batches(std::span<UpdateBatch> batches, const Cores& cores, std::span<const CudaStream> streams,
                        void (*order_streams)(CudaStream, CudaStream)) {
  std::int64_t host_bytes = 0;
  const UpdateBatch* with_f16 = nullptr;
  for (UpdateBatch& batch : batches) {
    if (!batch.has_work()) continue;
    if (batch.on_host()) {
      host_bytes += batch.bytes();
      continue;
    }
    for (CudaStream other : streams) order_streams(other, batch.key.stream);
    batch.upload(batch.key.stream);
    batch.enqueue(nullptr, batch.key.stream);
    for (CudaStream other : streams) order_streams(batch.key.stream, other);
    if (batch.key.kernels.has_f16) with_f16 = &batch;
  }
  const int workers = workers_for(cores, host_bytes);
  run_workers(workers, [&](int worker) {
    for (const UpdateBatch& batch : batches) {
      if (batch.on_host() && batch.has_work()) batch.run_share(worker, workers);
    }
  });
  // Only f16 is likely enough to saturate to be worth a wait. Each batch's stream follows those before it.
  if (with_f16 != nullptr) with_f16->key.kernels.wait(with_f16->key.stream);
}

}  // namespace shardwise::detail
