// Reads a tensor of one element as a number.
#pragma once

#include "../math/pointwise.hpp"

namespace shardwise {

/// A tensor that is neither sharded nor `Partial`, so that every rank holds its whole value.
template <class X>
concept Readable = (detail::LayoutSpec::of<typename X::layout>().count == 0);

/// Returns the only element of `x` as a float, as a double for f64, or as the integer or bool that it is. It does not
/// communicate, but on CUDA it waits for the tensor's stream. Throws `Error` unless `x` is a valid view with exactly
/// one element.
template <AnyTensor X>
[[nodiscard]] auto item(const X& x) {
  static_assert(Readable<X>,
                "shardwise: a pending or sharded value cannot be read as a number; call sw::all_reduce or "
                "sw::redistribute first.");
  using T = detail::Number<dtype_of<typename X::element_type>>;
  const detail::ViewData& data = data_of(x);
  detail::require_sound(data);
  if (data.count != 1) detail::fail({"item: ", detail::label_of(data), " should have one element"});
  T value;
  detail::Local<typename X::device>::copy_with_host(&value, data.memory.data, sizeof value, data.memory.stream);
  return static_cast<std::conditional_t<Element<T>, detail::ComputeType<T>, T>>(value);
}

}  // namespace shardwise
