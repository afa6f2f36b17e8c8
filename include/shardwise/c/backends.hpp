// The C interface's back ends.
#pragma once

#include <vector>

// MPI's back end comes before shardwise.h, since it decides whether mpi.h has its old C++ bindings.
#if defined(SHARDWISE_WITH_MPI)
#include "../backends/mpi.hpp"
#endif
#if defined(SHARDWISE_WITH_GLOO)
#include "../backends/gloo.hpp"
#endif
#if defined(SHARDWISE_WITH_NCCL)
#include "../backends/nccl.hpp"
#endif

#include "../comm/solo.hpp"
#include "mesh.hpp"

namespace shardwise::detail::c {

template <class B>
shardwise_backend* handle_of(const B& backend) {
  return new shardwise_backend{CudaBackend<B>, [backend](MeshState& mesh) { attach(mesh, backend); }};
}

inline Timeout timeout_of(std::int64_t milliseconds) {
  return milliseconds == 0 ? default_timeout : Timeout(milliseconds);
}

/// A back end whose messages the trainer's own function carries.
class CustomBackend {
 public:
  using device = Cpu;

  CustomBackend(int rank, int size, shardwise_exchange function, void* context)
      : rank_(rank), size_(size), function_(function), context_(context) {
    if (function == nullptr) fail({"the argument `exchange` is a null pointer"});
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    messages_.clear();
    for (const Send& send : sends) messages_.push_back({send.peer, const_cast<void*>(send.data), send.bytes});
    for (const Receive& receive : receives) messages_.push_back({receive.peer, receive.data, receive.bytes});
    const int code =
        function_(context_, messages_.data(), sends.size(), messages_.data() + sends.size(), receives.size());
    if (code != 0) fail<MeshFailure>({"the trainer's exchange function returned ", code});
  }

 private:
  int rank_;
  int size_;
  shardwise_exchange function_;
  void* context_;
  std::vector<shardwise_message> messages_;
};

}  // namespace shardwise::detail::c

shardwise_status shardwise_backend_solo(shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [] { return handle_of(shardwise::Solo{}); });
}

shardwise_status shardwise_backend_custom(int rank, int size, shardwise_exchange exchange, void* context,
                                          shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [&] { return handle_of(CustomBackend(rank, size, exchange, context)); });
}

#if defined(SHARDWISE_WITH_MPI)
shardwise_status shardwise_backend_mpi(MPI_Comm communicator, int64_t timeout_ms, shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [&] { return handle_of(shardwise::Mpi(communicator, timeout_of(timeout_ms))); });
}
#endif

#if defined(SHARDWISE_WITH_GLOO)
shardwise_status shardwise_backend_gloo(const std::shared_ptr<gloo::Context>& context, int64_t timeout_ms,
                                        shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [&] { return handle_of(shardwise::Gloo(context, timeout_of(timeout_ms))); });
}

shardwise_status shardwise_backend_gloo_from_launcher(int64_t timeout_ms, shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [&] { return handle_of(shardwise::Gloo::from_launcher(timeout_of(timeout_ms))); });
}
#endif

#if defined(SHARDWISE_WITH_NCCL)
shardwise_status shardwise_backend_nccl(ncclComm* communicator, CUstream_st* stream, int64_t timeout_ms,
                                        shardwise_backend** backend) {
  using namespace shardwise::detail::c;
  return create(backend, [&] { return handle_of(shardwise::Nccl(communicator, stream, timeout_of(timeout_ms))); });
}
#endif

void shardwise_backend_destroy(shardwise_backend* backend) { delete backend; }
