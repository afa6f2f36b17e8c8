// libtorch's gradients with nothing copied, and a back end over the trainer's own process group.
#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "any_view.hpp"

namespace shardwise {
namespace detail {

inline ForeignBlock describe_torch(const at::Tensor& parameter, CudaStream stream, ViewOptions& options) {
  if (!parameter.defined()) return {.buffer = {}, .problem = "is an undefined tensor"};
  const at::Tensor& gradient = parameter.grad();
  const at::Tensor& model = gradient.defined() ? gradient : parameter;
  ForeignBlock found{.buffer = {.on_cuda = model.is_cuda(), .stream = stream},
                     .extents = {model.sizes().data(), model.sizes().size()},
                     .has_extents = true};
  constexpr at::ScalarType types[] = {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble};
  static_assert(std::size(types) == dtype_count, "shardwise: give each DType its ATen scalar type here.");
  int type = 0;
  while (type < dtype_count && types[type] != model.scalar_type()) ++type;
  found.buffer.dtype = static_cast<DType>(type % dtype_count);
  if (!gradient.defined()) return found;
  if (gradient.layout() != at::kStrided) {
    found.problem = "has a sparse gradient; make it dense, or build the module with sparse = false";
  } else if (type == dtype_count) {
    found.problem =
        text({"has a gradient of type ", c10::toString(gradient.scalar_type()), ", not f32, bf16, f16 or f64"});
  } else if (!gradient.is_cpu() && !gradient.is_cuda()) {
    found.problem = text({"has a gradient on ", gradient.device().str(), ", which is neither the host nor CUDA"});
  } else {
    if (!gradient.is_contiguous()) options.strides = gradient.strides().vec();
    found.buffer.data = gradient.data_ptr();
    found.buffer.count = reach_of(found.extents, options.strides);
  }
  return found;
}

}  // namespace detail

/// Returns a callable for `GradSet::add`, which holds `parameter` and looks up its gradient on each call. An undefined
/// gradient counts as zeros. `layout` describes the whole of which the parameter is this rank's block. For parameters
/// on a GPU, use `torch_grad<sw::Cuda>` in a file that includes cuda.cuh, and pass the stream of the backward pass.
/// Like `any_view`, it neither communicates nor throws `Error`.
template <class Widest = Cpu, AnyMesh M>
[[nodiscard]] auto torch_grad(const M& mesh, at::Tensor parameter, AnyLayout layout = {}, CudaStream stream = nullptr) {
  return [mesh, parameter = std::move(parameter), layout = std::move(layout), stream] {
    ViewOptions options;
    const detail::ForeignBlock found = detail::describe_torch(parameter, stream, options);
    return detail::make_any_view<Widest>(mesh, found, layout, std::move(options));
  };
}

/// Returns a set with the `torch_grad` of each of `parameters`, which are replicated and given as by
/// `module.named_parameters()`. It does not communicate.
template <class Widest = Cpu, AnyMesh M, class NamedParameters>
[[nodiscard]] GradSet<M> torch_grads(const M& mesh, const NamedParameters& parameters, CudaStream stream = nullptr) {
  GradSet<M> set(mesh);
  for (const auto& item : parameters) set.add(item.key(), torch_grad<Widest>(mesh, item.value(), {}, stream));
  return set;
}

/// A host back end over the trainer's PyTorch process group. NCCL has no tags, so over NCCL two threads need two
/// process groups.
class TorchGroup {
 public:
  /// It carries host memory.
  using device = Cpu;

  /// Borrows `group`, such as `process_group->getBackend(c10::kCPU)`. For NCCL, pass the rank's GPU as `through`: host
  /// bytes then cross as tensors on it. `timeout` bounds each exchange. It is collective, and ranks must wrap a group
  /// in the same order, since each wrapper gets a tag of its own. Throws `Error` for a null group or an invalid
  /// time-out, and `MeshFailure` if it cannot reach the other ranks.
  explicit TorchGroup(c10::intrusive_ptr<c10d::Backend> group, at::Device through = at::kCPU,
                      Timeout timeout = default_timeout)
      : group_(std::move(group)), through_(through), timeout_(detail::checked_timeout(timeout)) {
    if (!group_) detail::fail({"sw::TorchGroup needs a process group, but got a null pointer"});
    if (through_.is_cpu()) tag_ = agree_on_tag();
  }

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return group_->getRank(); }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return group_->getSize(); }

  /// Returns once all these transfers are done. Throws `MeshFailure` if a peer is lost or the time-out passes.
  /// Plans' numbers go ahead of their data, since Gloo ends the process if a message is longer than expected.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options) {
    if (options.meanwhile) options.meanwhile();
    if (options.plan != 0) {
      detail::NumberedMessages numbers;
      numbers.make_headers(sends, receives, options.plan);
      exchange(numbers.sends, numbers.receives);
      numbers.check(options.plan);
    }
    exchange(sends, receives);
  }

  /// Starts all these messages at once, and returns when they are done. Throws `MeshFailure` if a peer is lost or the
  /// time-out passes.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    std::vector<std::vector<at::Tensor>> tensors;
    tensors.reserve(sends.size() + receives.size());
    for (const Receive& receive : receives) tensors.push_back({bytes_at(receive.data, receive.bytes).to(through_)});
    for (const Send& send : sends) tensors.push_back({bytes_at(const_cast<void*>(send.data), send.bytes).to(through_)});
    // NCCL must see both directions at once, or two ranks would each wait to receive.
    const bool coalesces = !through_.is_cpu();
    if (coalesces) group_->startCoalescing();
    std::vector<std::pair<c10::intrusive_ptr<c10d::Work>, int>> pending;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const bool receiving = i < receives.size();
      const int peer = receiving ? receives[i].peer : sends[i - receives.size()].peer;
      pending.emplace_back(receiving ? group_->recv(tensors[i], peer, tag_) : group_->send(tensors[i], peer, tag_),
                           peer);
    }
    if (coalesces) pending = {{group_->endCoalescing(), pending[0].second}};
    const detail::Deadline deadline(timeout_);
    for (const auto& [work, peer] : pending) {
      try {
        if (work && !work->wait(deadline.remaining())) detail::fail({"aborted"});
      } catch (const std::exception& error) {
        detail::fail<MeshFailure>({"lost rank ", peer, ": ", detail::reason_of(error)});
      }
    }
    for (std::size_t i = 0; coalesces && i < receives.size(); ++i)
      bytes_at(receives[i].data, receives[i].bytes).copy_(tensors[i][0]);
  }

 private:
  static constexpr int first_tag = 0x5357;

  /// Rank 0 chooses, because ranks that belong to different groups have made different numbers of wrappers.
  int agree_on_tag() {
    static std::atomic<int> last_tag = first_tag;
    int tag = rank() == 0 ? ++last_tag : 0;
    std::vector<Send> sends;
    for (int peer = 1; rank() == 0 && peer < size(); ++peer) sends.push_back({peer, &tag, sizeof tag});
    const Receive receive{0, &tag, sizeof tag};
    try {
      exchange(sends, {&receive, rank() == 0 ? 0U : 1U});
    } catch (const std::exception& error) {
      detail::fail<MeshFailure>({"sw::TorchGroup could not reach the other ranks: ", detail::reason_of(error)});
    }
    return tag;
  }

  static at::Tensor bytes_at(void* data, std::size_t bytes) {
    return at::from_blob(data, {static_cast<std::int64_t>(bytes)}, at::kByte);
  }

  c10::intrusive_ptr<c10d::Backend> group_;
  at::Device through_;
  Timeout timeout_;
  int tag_ = first_tag;
};

}  // namespace shardwise
