// The C interface's asynchronous calls where nvcc does not compile it. Each is refused.
#pragma once

#include "status.hpp"

namespace shardwise::detail::c {

inline shardwise_status refuse_without_nvcc(const char* function) {
  return status_of([&] {
    fail({function, " needs the CUDA kernels; compile the file that includes c_implementation.hpp with nvcc"});
  });
}

}  // namespace shardwise::detail::c

shardwise_status shardwise_clip_grad_norm_async(shardwise_grads*, double, const shardwise_norm_options*) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}

shardwise_status shardwise_clip_scale_async(shardwise_grads*, double, const shardwise_norm_options*, const float**) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}

shardwise_status shardwise_grads_wait(shardwise_grads*, shardwise_clip_result*) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}

shardwise_status shardwise_parallel_step_async(shardwise_parallel*, const shardwise_step_options*) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}

shardwise_status shardwise_parallel_publish_options(shardwise_parallel*) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}

shardwise_status shardwise_parallel_wait(shardwise_parallel*, shardwise_step_result*) {
  return shardwise::detail::c::refuse_without_nvcc(__func__);
}
