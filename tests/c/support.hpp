// What the tests of the C interface share: handles that free themselves, and meshes over the tests' back ends.
#pragma once

#include <shardwise/shardwise.h>

#include "../checkpoint/support.hpp"

namespace c_tests {

template <class T, void (*Destroy)(T*)>
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { reset(); }

  operator T*() const { return pointer_; }
  T** out() { return &pointer_; }
  void reset() { Destroy(std::exchange(pointer_, nullptr)); }

 private:
  T* pointer_ = nullptr;
};

using Backend = Handle<shardwise_backend, shardwise_backend_destroy>;
using Mesh = Handle<shardwise_mesh, shardwise_mesh_destroy>;
using Grads = Handle<shardwise_grads, shardwise_grads_destroy>;
using Parallel = Handle<shardwise_parallel, shardwise_parallel_destroy>;
using State = Handle<shardwise_state, shardwise_state_destroy>;

inline void ok(shardwise_status status) {
  REQUIRE_MESSAGE(status == SHARDWISE_OK, std::string(shardwise_last_error()));
}

inline void refused(shardwise_status status, std::string_view part) {
  const std::string message = status == SHARDWISE_OK ? "it succeeded" : shardwise_last_error();
  CHECK_MESSAGE((status == SHARDWISE_ERROR && message.find(part) != std::string::npos), message, " lacks ", part);
}

/// The test's back end, as a trainer's own transport.
class OwnTransport {
 public:
  explicit OwnTransport(TestBackend backend) : inner_(std::move(backend)) {
    ok(shardwise_backend_custom(inner_.rank(), inner_.size(), exchange, this, handle_.out()));
  }

  operator shardwise_backend*() const { return handle_; }

 private:
  static int exchange(void* self, const shardwise_message* sends, std::size_t send_count,
                      const shardwise_message* receives, std::size_t receive_count) {
    std::vector<sw::Send> out;
    std::vector<sw::Receive> in;
    for (const shardwise_message& m : std::span(sends, send_count)) out.push_back({m.peer, m.data, m.bytes});
    for (const shardwise_message& m : std::span(receives, receive_count)) in.push_back({m.peer, m.data, m.bytes});
    static_cast<OwnTransport*>(self)->inner_.exchange(out, in);
    return 0;
  }

  TestBackend inner_;
  Backend handle_;
};

struct HostMesh : Mesh {
  OwnTransport transport;

  HostMesh(const TestBackend& backend, std::initializer_list<shardwise_axis> axes) : transport(backend) {
    ok(shardwise_mesh_create(axes.begin(), axes.size(), transport, nullptr, out()));
  }

  explicit HostMesh(const TestBackend& backend) : HostMesh(backend, {{"dp", backend.size(), false}}) {}
};

template <class T>
shardwise_tensor flat(T* data, std::size_t count) {
  constexpr shardwise_dtype types[] = {SHARDWISE_F32, SHARDWISE_BF16, SHARDWISE_F16, SHARDWISE_F64};
  shardwise_tensor tensor{};
  tensor.data = data;
  tensor.count = count;
  tensor.dtype = types[static_cast<int>(sw::dtype_of<T>)];
  return tensor;
}

template <class T>
shardwise_tensor flat(std::vector<T>& values) {
  return flat(values.data(), values.size());
}

inline shardwise_placement along(const char* axis, shardwise_placement_kind kind,
                                 shardwise_reduction op = SHARDWISE_SUM) {
  return {kind, axis, 0, op};
}

/// The lists last until the end of the expression, which shows that the library copies them.
inline shardwise_tensor placed(shardwise_tensor tensor, std::initializer_list<std::int64_t> shape,
                               std::initializer_list<shardwise_placement> placements) {
  tensor.shape = shape.size() > 0 ? shape.begin() : nullptr;
  tensor.dims = shape.size();
  tensor.placements = placements.size() > 0 ? placements.begin() : nullptr;
  tensor.placement_count = placements.size();
  return tensor;
}

inline shardwise_parallel_options over_dp() {
  static const char* const name = "dp";
  shardwise_parallel_options options{};
  options.axes = &name;
  options.axis_count = 1;
  return options;
}

}  // namespace c_tests
