// Copies of a tensor on the host or on a GPU. They do not communicate.
#pragma once

#include <optional>
#include <type_traits>
#include <utility>

#include "pointwise.hpp"

namespace shardwise {
namespace detail {

/// A dense copy on another device, in the same layout.
template <class Device, class X>
auto copy_to_device(const X& x, CudaStream stream) {
  using Result = Tensor<std::remove_const_t<typename X::element_type>, X::dims, Device, typename X::layout>;
  using Through = std::conditional_t<std::is_same_v<Device, Cuda>, Device, typename X::device>;
  if constexpr (require_kernels<Through>()) {
    ViewData frame = data_of(x);
    require_sound(frame);
    std::optional<decltype(eval(x))> dense;
    const void* source = frame.strided ? dense.emplace(eval(x)).data() : frame.memory.data;
    frame.make_dense();
    CudaStream from = frame.memory.stream;
    auto result = allocate<Result>(std::move(frame), stream);
    if constexpr (std::is_same_v<typename X::device, Device>) Local<Device>::order(from, stream);
    Local<Through>::copy_with_host(result.data(), source, result.local_size() * sizeof *result.data(),
                                   std::is_same_v<Device, Cuda> ? stream : from);
    return result;
  }
}

}  // namespace detail

/// Returns a dense copy of this rank's block on the current GPU, with the same placements. The result belongs to
/// `stream`. It waits for the copy, and does not communicate.
template <AnyTensor X>
[[nodiscard]] auto to_cuda(const X& x, CudaStream stream) {
  return detail::copy_to_device<Cuda>(x, stream);
}

/// Returns a dense copy of this rank's block on the host. It waits for the tensor's stream, and does not communicate.
template <AnyTensor X>
[[nodiscard]] auto to_host(const X& x) {
  return detail::copy_to_device<Cpu>(x, nullptr);
}

}  // namespace shardwise
