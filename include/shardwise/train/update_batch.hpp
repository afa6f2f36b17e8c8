// Parameters of one group, kind and device, and the pass that updates them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "../ops/math/frame.hpp"

namespace shardwise::detail {

/// Checks that a view has the parameter's elements, and names it. Plain tensors may also be flat.
inline ViewData& match(ViewData& view, const ViewData& parameter, std::string name) {
  view.name = std::move(name);
  if (!view.problem.empty()) fail({label_of(view), " ", view.problem});
  const bool flat =
      view.placements.empty() && (view.local.dims == 1 || parameter.local.dims == 1) && view.count == parameter.count;
  const bool same = view.shape == parameter.shape && view.offset == parameter.offset && view.count == parameter.count &&
                    view.stages == parameter.stages;
  if (!flat && !same) fail({label_of(view), " should have the shape and block of ", label_of(parameter)});
  return view;
}

/// How one kind of parameter is updated on one device.
struct UpdateKernels {
  void (*on_host)(const UpdateSettings&, const UpdateStreams&, std::int64_t) = nullptr;
  void (*on_cuda)(const UpdateList&, const UpdateSettings&, const UpdateSettings*, int, CudaStream) = nullptr;
  int (*count_blocks)() = nullptr;
  Storage (*allocate_pinned)(std::size_t, CudaStream) = nullptr;
  Storage (*allocate_on_gpu)(std::size_t) = nullptr;
  void (*enqueue_copy)(void*, const void*, std::size_t, CudaStream) = nullptr;
  int sizes[UpdateStreams::count] = {};  // 0 for a stream that is not used

  template <class Device, class Kind>
  static UpdateKernels of() {
    constexpr int state = sizeof(typename Kind::State);
    UpdateKernels kernels{.sizes = {sizeof(typename Kind::Param), sizeof(typename Kind::Grad),
                                    std::is_void_v<typename Kind::Narrow> ? 0 : 2, Kind::states > 0 ? state : 0,
                                    Kind::states > 1 ? state : 0}};
    if constexpr (std::is_same_v<Device, Cpu>) {
      kernels.on_host = SHARDWISE_DISPATCH(update_run<Kind>);
    } else {
      kernels.on_cuda = Local<Device>::template update<Kind>;
      kernels.count_blocks = Local<Device>::template update_blocks<Kind>;
      kernels.allocate_pinned = Local<Device>::allocate_pinned;
      kernels.allocate_on_gpu = Local<Device>::allocate_lasting;
      kernels.enqueue_copy = Local<Device>::enqueue_copy;
    }
    return kernels;
  }
};

class UpdateBatch {
 public:
  UpdateBatch(int of_group, int of_clip_group, const UpdateKernels& kernels, CudaStream stream)
      : group(of_group), clip_group(of_clip_group), kernels_(kernels), stream_(stream) {}

  int group;
  int clip_group;
  UpdateSettings settings;

  [[nodiscard]] bool takes(int of_group, int of_clip_group, const UpdateKernels& kernels, CudaStream stream) const {
    return group == of_group && clip_group == of_clip_group && kernels_.on_host == kernels.on_host &&
           kernels_.on_cuda == kernels.on_cuda && stream_ == stream;
  }

  [[nodiscard]] bool on_host() const { return kernels_.on_host != nullptr; }
  [[nodiscard]] CudaStream stream() const { return stream_; }

  /// One view for each stream, null where it is not used.
  void add(std::span<const ViewData* const> views) {
    UpdatePiece piece{.streams = {}, .count = views[0]->count, .start = tiles_};
    if (piece.count == 0) return;
    for (std::size_t s = 0; s < views.size(); ++s) {
      if (views[s] == nullptr) continue;
      piece.streams.at[s] = views[s]->memory.data;
      if (s >= UpdatePiece::may_be_strided || !views[s]->strided) continue;
      piece.strides[s] = strides_.size();
      strides_.push_back(views[s]->local.merged());
    }
    pieces_.push_back(piece);
    tiles_ += ceil_div(piece.count, UpdatePiece::tile);
    resident_.reset();
  }

  /// Does all that can fail before a step writes anything. It does not wait for the GPU.
  void prepare() {
    if (on_host() || resident_ || pieces_.empty()) return;
    staged_ = kernels_.allocate_pinned(list_bytes(), nullptr);
    auto* pieces = static_cast<UpdatePiece*>(staged_.get());
    std::memcpy(pieces, pieces_.data(), pieces_.size() * sizeof(UpdatePiece));
    if (!strides_.empty())
      std::memcpy(static_cast<void*>(pieces + pieces_.size()), strides_.data(), strides_.size() * sizeof(Strides));
    blocks_ = kernels_.count_blocks();
    resident_ = kernels_.allocate_on_gpu(list_bytes());
    uploaded_ = false;
  }

  /// Copies a prepared list to the GPU, unless it is there. The stream is not being captured.
  void upload(CudaStream stream) {
    if (resident_ && !std::exchange(uploaded_, true))
      kernels_.enqueue_copy(resident_.get(), staged_.get(), list_bytes(), stream);
  }

  /// `live` is in device memory, and replaces `settings` unless it is null.
  void enqueue(const UpdateSettings* live, CudaStream stream) const {
    if (!resident_) return;
    const auto* pieces = static_cast<const UpdatePiece*>(resident_.get());
    kernels_.on_cuda({pieces, reinterpret_cast<const Strides*>(pieces + pieces_.size()), pieces_.size(), tiles_},
                     settings, live, blocks_, stream);
  }

  /// About how many bytes the pass touches.
  [[nodiscard]] std::int64_t bytes() const {
    return tiles_ * UpdatePiece::tile * (kernels_.sizes[0] + kernels_.sizes[1] + kernels_.sizes[3]);
  }

  /// One worker's equal share of the host pass.
  void run_share(int worker, int workers) const {
    std::int64_t tile = tiles_ * worker / workers;
    const std::int64_t last = tiles_ * (worker + 1) / workers;
    const std::int64_t step = SHARDWISE_DISPATCH(formula_step);
    for (int index = index_at(pieces_.data(), pieces_.size(), tile); tile < last; ++index) {
      const UpdatePiece& piece = pieces_[index];
      std::int64_t begin = (tile - piece.start) * UpdatePiece::tile;
      const std::int64_t end = smaller(piece.count, (last - piece.start) * UpdatePiece::tile);
      if (piece.strides[0] < 0 && piece.strides[1] < 0 && piece.strides[2] < 0) {
        const std::int64_t whole_steps = (end - begin) & -step;
        UpdateStreams streams;
        for (int s = 0; s < UpdateStreams::count; ++s)
          streams.at[s] = static_cast<std::byte*>(piece.streams.at[s]) + begin * kernels_.sizes[s];
        kernels_.on_host(settings, streams, whole_steps);
        begin += whole_steps;
      }
      for (; begin < end; begin += UpdatePiece::tile)
        run_buffered(piece, begin, smaller<std::int64_t>(UpdatePiece::tile, end - begin), step);
      tile = piece.start + ceil_div(piece.count, UpdatePiece::tile);
    }
  }

 private:
  [[nodiscard]] std::size_t list_bytes() const {
    return pieces_.size() * sizeof(UpdatePiece) + strides_.size() * sizeof(Strides);
  }

  /// Strided elements and ragged ends pass through buffers, so that every element meets the same vector code.
  [[gnu::noinline]] void run_buffered(const UpdatePiece& piece, std::int64_t first, std::int64_t count,
                                      std::int64_t step) const {
    alignas(64) std::byte buffers[UpdateStreams::count][UpdatePiece::tile * sizeof(double)];
    const std::int64_t padded = ceil_div(count, step) * step;
    UpdateStreams streams;
    const auto move = [&](Direction direction, int s) {
      const bool strided = s < UpdatePiece::may_be_strided && piece.strides[s] >= 0;
      std::byte* dense = static_cast<std::byte*>(piece.streams.at[s]) + (strided ? 0 : first * kernels_.sizes[s]);
      if (strided)
        return transfer(direction, piece.streams.at[s], strides_[piece.strides[s]], kernels_.sizes[s], first, count,
                        buffers[s]);
      const bool packs = direction == Direction::pack;
      std::memcpy(packs ? buffers[s] : dense, packs ? dense : buffers[s], count * kernels_.sizes[s]);
    };
    for (int s = 0; s < UpdateStreams::count; ++s) {
      if (kernels_.sizes[s] == 0) continue;
      move(Direction::pack, s);
      std::memset(buffers[s] + count * kernels_.sizes[s], 0, (padded - count) * kernels_.sizes[s]);
      streams.at[s] = buffers[s];
    }
    kernels_.on_host(settings, streams, padded);
    for (int s = 0; s < UpdateStreams::count; ++s) {
      if (kernels_.sizes[s] != 0 && (s != UpdateStreams::grad || settings.zeroes_gradients)) move(Direction::unpack, s);
    }
  }

  UpdateKernels kernels_;
  CudaStream stream_;
  Array<UpdatePiece> pieces_;
  Array<Strides> strides_;
  std::int64_t tiles_ = 0;
  Storage staged_;
  Storage resident_;
  bool uploaded_ = false;
  int blocks_ = 0;
};

}  // namespace shardwise::detail
