// The GPU's passes over a list of pieces: its scratch memory, and its launches.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>

#include "../device_passes.hpp"
#include "edit.hpp"
#include "exact.hpp"
#include "launch.cuh"
#include "local.cuh"
#include "measure.hpp"
#include "resident_list.hpp"
#include "streams.hpp"

namespace shardwise::detail::gpu {

class Passes final : public DevicePasses {
 public:
  /// What the asynchronous form keeps here, so that it lives as long as the list that graphs refer to.
  struct Extra {
    virtual ~Extra() = default;
  };

  static std::unique_ptr<DevicePasses> make(WorkStream* work) {
    const int gpu = work != nullptr ? work->gpu() : current_gpu();
    const OnGpu on(gpu);
    return std::make_unique<Passes>(work, gpu);
  }

  Passes(WorkStream* work, int gpu) : streams(work), gpu_(gpu), most_blocks_(resident_blocks(gpu)) {}

  ~Passes() override {
    try {
      streams.drain();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): after a fault, nothing is left running
    }
  }

  Whereabouts locate(const void* pointer) override { return locate_memory(pointer); }
  int gpu() override { return gpu_; }
  void begin_range(const char* name) override { gpu::begin_range(name); }
  void end_range() override { gpu::end_range(); }

  void load(std::span<Piece> pieces, std::span<const Strides> strides, std::span<const CudaStream> trainers) override {
    const OnGpu on(gpu_);
    resident_.set(pieces, strides);
    streams.set(trainers);
  }

  void start_measuring(const MeasureTask& task) override {
    blocking([&] { enqueue_measure(task, {}, &mailbox_->record); });
  }

  Measurement finish_measuring() override {
    wait();
    return mailbox_->record.measurement;
  }

  Measurement measure_doubles(double* values, std::int64_t count, const MeasureTask& task) override {
    mailbox_->piece = {.data = values, .count = count, .copy = {}, .type = DType::f64};
    const PieceList list{&mailbox_->piece, nullptr, 1, tiles_of(mailbox_->piece)};
    blocking([&] {
      launch(MeasureKernel{list, task, {scratch_->measurements, &scratch_->counter}, nullptr, {}, &mailbox_->record},
             blocks_for(list), streams.work());
    });
    return finish_measuring();
  }

  void start_exact_sum(bool squared) override {
    blocking([&] { enqueue_exact_sum(squared, &mailbox_->exact, nullptr); });
  }

  ExactSum finish_exact_sum() override {
    wait();
    return mailbox_->exact;
  }

  void start_edit(const Edit& edit) override {
    blocking([&] { enqueue_edit(edit, nullptr); });
  }

  void finish_edit() override { wait(); }

  void measure_more(const MeasureTask& task, bool first) override {
    blocking([&] {
      const PieceList& list = resident_.list();
      launch(
          MeasureKernel{
              list, task, {scratch_->measurements, &scratch_->counter}, nullptr, {}, &mailbox_->record, true, !first},
          blocks_for(list), streams.work());
      streams.release(false);
    });
  }

  void start_census(const MeasureTask& task) override { start_by_piece(task, true); }

  Measurement finish_census(const MeasureTask& task, Census* each) override {
    Measurement total;
    finish_by_piece([&](int piece, const Measurement& part) {
      total.add(part, task.p);
      each[piece].add(part.counted);
      each[piece].add(part.later_copies);
    });
    return total;
  }

  void profile(Profile* profiles) override {
    start_by_piece({.sketch = true}, false);
    for (int piece = 0; piece < resident_.list().count; ++piece) profiles[piece] = {};
    finish_by_piece([&](int piece, const Measurement& part) {
      for (int lane = 0; lane < sketch_lanes; ++lane) profiles[piece].sketch[lane] += part.sketch[lane];
      profiles[piece].squares.add(part.counted.squares, 2);
      profiles[piece].squares.add(part.later_copies.squares, 2);
    });
  }

  void download(const void* block, const Strides& strides, int element_size, std::int64_t first, std::int64_t count,
                void* to) override {
    std::byte* packed = staging(count * element_size);
    blocking([&] {
      transfer(Direction::pack, const_cast<void*>(block), strides, element_size, first, count, packed, streams.work());
    });
    wait();
    std::memcpy(to, packed, count * element_size);
  }

  /// Comes before the `enqueue` functions, with this GPU selected.
  void begin(bool capturing) {
    streams.join(capturing);
    resident_.upload(streams.work(), capturing);
    if (counter_is_zero_) return;
    SHARDWISE_CUDA(cudaMemsetAsync, &scratch_->counter, 0, sizeof scratch_->counter, streams.work());
    counter_is_zero_ = !capturing;
  }

  void enqueue_measure(const MeasureTask& task, const Agreement& agreement, Record* record) {
    launch(
        MeasureKernel{resident_.list(), task, {scratch_->measurements, &scratch_->counter}, nullptr, agreement, record},
        blocks_for(resident_.list()), streams.work());
  }

  void enqueue_exact_sum(bool squared, ExactSum* total, const bool* needed) {
    launch(ExactKernel{resident_.list(), squared, {scratch_->exact_sums, &scratch_->counter}, total, needed},
           blocks_for(resident_.list()), streams.work());
  }

  void enqueue_edit(const Edit& edit, const double* scale) {
    launch(EditKernel{{}, resident_.list(), edit, scale}, blocks_for(resident_.list()), streams.work());
  }

  Streams streams;
  std::unique_ptr<Extra> extra;

 private:
  struct Scratch {
    Measurement measurements[max_blocks];
    ExactSum exact_sums[max_blocks];
    unsigned counter;
  };

  /// Pinned, so that a kernel's last thread can hand its result straight to the host.
  struct Mailbox {
    Record record;
    ExactSum exact;
    Piece piece;
  };

  [[nodiscard]] int blocks_for(const PieceList& list) const {
    return static_cast<int>(larger<std::int64_t>(1, smaller<std::int64_t>(list.length, most_blocks_)));
  }

  template <class Enqueue>
  void blocking(Enqueue enqueue) {
    const OnGpu on(gpu_);
    if (streams.capturing()) refuse_blocking_under_capture();
    begin(false);
    enqueue();
  }

  void wait() {
    const OnGpu on(gpu_);
    streams.wait();
  }

  /// Each block takes a stretch of one piece, and hands its result straight to the host.
  void start_by_piece(const MeasureTask& task, bool pools) {
    const PieceList& list = resident_.list();
    const std::int64_t longest = ceil_div(list.length, std::int64_t{4} * most_blocks_);
    const std::size_t room = list.count + std::size_t{4} * most_blocks_;
    auto* parts =
        reinterpret_cast<Measurement*>(staging(room * sizeof(Measurement) + (room + 1) * sizeof(std::int64_t)));
    auto* cuts = reinterpret_cast<std::int64_t*>(parts + room);
    owners_.clear();
    for (int index = 0; index < list.count; ++index) {
      const Piece& piece = resident_.host_pieces()[index];
      for (std::int64_t tile = 0; tile < tiles_of(piece); tile += longest) {
        cuts[owners_.size()] = piece.start + tile;
        owners_.push_back(index);
      }
    }
    cuts[owners_.size()] = list.length;
    blocking([&] {
      launch(MeasureKernel{list, task, {parts, nullptr}, cuts, {}, nullptr, pools}, owners_.size(), streams.work());
    });
  }

  template <class Take>
  void finish_by_piece(Take take) {
    wait();
    for (int i = 0; i < owners_.size(); ++i) take(owners_[i], reinterpret_cast<const Measurement*>(staging_.get())[i]);
  }

  std::byte* staging(std::size_t bytes) {
    if (bytes > staging_bytes_) {
      staging_ = allocate_pinned<std::byte>(bytes);
      staging_bytes_ = bytes;
    }
    return staging_.get();
  }

  int gpu_;
  int most_blocks_;
  ResidentList resident_;
  DeviceMemory<Scratch> scratch_ = allocate_on_gpu<Scratch>();
  bool counter_is_zero_ = false;
  PinnedMemory<Mailbox> mailbox_ = allocate_pinned<Mailbox>();
  PinnedMemory<std::byte> staging_;
  std::size_t staging_bytes_ = 0;
  Array<int> owners_;  // the piece that each block of `start_by_piece` took
};

}  // namespace shardwise::detail::gpu
