// Tensors that own this rank's block.
#pragma once

#include <cstddef>
#include <utility>

#include "storage.hpp"
#include "view.hpp"

namespace shardwise {

/// This rank's block of a tensor, in dense row-major memory that it owns. It can be moved but not copied, and a const
/// one is read-only. Its views stay valid after a move. Once it is destroyed or assigned another tensor, any call that
/// uses one of those views throws.
///
/// `zeros` makes one, and `TensorOn` names its type. It also has the inherited members that `View` lists, such as
/// `shape()`.
template <class T, int Dims, class Device, class L>
class Tensor : public detail::Distributed<T, Dims, Device, L> {
 public:
  /// Returns the address of the first element of this rank's block.
  [[nodiscard]] T* data() { return static_cast<T*>(storage_.get()); }
  /// Returns the address of the first element of this rank's block, for reading only.
  [[nodiscard]] const T* data() const { return static_cast<const T*>(storage_.get()); }

  /// Returns this rank's block as a `std::span`, or on CUDA as a `CudaSpan`.
  [[nodiscard]] auto elements() & { return span_of(data()); }
  /// Returns this rank's block as a read-only `std::span`, or on CUDA as a read-only `CudaSpan`.
  [[nodiscard]] auto elements() const& { return span_of(data()); }
  void elements() && = delete;

  /// Returns a view of the same elements.
  [[nodiscard]] View<T, Dims, Device, L> view() & {
    return detail::Factory::make<View<T, Dims, Device, L>>(data_of(*this));
  }
  /// Returns a read-only view of the same elements.
  [[nodiscard]] View<const T, Dims, Device, L> view() const& {
    return detail::Factory::make<View<const T, Dims, Device, L>>(data_of(*this));
  }
  void view() && = delete;

  /// Passes a CUDA tensor to a stream that is ordered after its own. It is then used, and freed, on that one.
  friend void release_on(Tensor& tensor, CudaStream stream) {
    tensor.storage_.get_deleter().stream = stream;
    tensor.set_stream(stream);
  }

 private:
  friend detail::Factory;

  Tensor(detail::ViewData data, detail::Storage storage)
      : detail::Distributed<T, Dims, Device, L>(std::move(data)), storage_(std::move(storage)) {}

  template <class Element>
  auto span_of(Element* first) const {
    if constexpr (std::is_same_v<Device, Cuda>) {
      return cuda_span(first, this->local_size(), data_of(*this).memory.stream);
    } else {
      return std::span(first, this->local_size());
    }
  }

  detail::Storage storage_;
};

namespace detail {

template <class T, int Dims, class Device, class L>
void as_distributed(const Distributed<T, Dims, Device, L>&);

template <class G>
inline constexpr bool is_owning = false;
template <class T, int Dims, class Device, class L>
inline constexpr bool is_owning<Tensor<T, Dims, Device, L>> = true;

}  // namespace detail

/// A `View` or an owning `Tensor`, or a reference to one.
template <class X>
concept AnyTensor = requires(const std::remove_cvref_t<X>& tensor) { detail::as_distributed(tensor); };

/// A view, an owning tensor or a plain buffer.
template <class X>
concept TensorOrBuffer = AnyTensor<X> || PlainBuffer<X>;

/// The type of an owning tensor with the placements `P` on the mesh type `M`.
template <class M, class T, int Dims, class Device, class... P>
using TensorOn = Tensor<T, Dims, Device, LayoutOn<M, Dims, P...>>;

}  // namespace shardwise
