find_package(benchmark REQUIRED)

function(add_benchmark name)
  add_executable(${name} harness.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE benchmark::benchmark shardwise::shardwise)
endfunction()

if(SHARDWISE_HAS_NVCC)
  add_benchmark(bench_gpu gpu.cu)
  add_dependencies(cuda_programs bench_gpu)
endif()

# This runs on the tests' emulator, which reads the PTX from the program itself.
if(SHARDWISE_HAS_NVCC AND BUILD_TESTING)
  add_executable(kernel_counts kernel_counts.cu)
  set_target_properties(kernel_counts PROPERTIES CUDA_ARCHITECTURES 90-virtual CUDA_RUNTIME_LIBRARY None
                                                 LINKER_LANGUAGE CXX)
  target_compile_options(kernel_counts PRIVATE --no-compress)
  target_link_libraries(kernel_counts PRIVATE cuda_emulator shardwise::shardwise)
  if(SHARDWISE_EVERY_CUDA_BUILD)
    add_dependencies(cuda_programs kernel_counts)
  endif()
endif()

if(TARGET shardwise::mpi AND TARGET shardwise::gloo AND TARGET shardwise::cblas AND TARGET shardwise::checkpoint)
  set(tensor_files checkpoint.cpp layers.cpp lists.cpp math.cpp other.cpp)
  set(training_files adaptive.cpp norm.cpp optimizers.cpp scale.cpp sharded.cpp train.cpp)
  add_benchmark(bench ${tensor_files} ${training_files} limits.cpp parallel.cpp)
  # Most of the time goes to the library's code, which files that are compiled together share.
  set_target_properties(bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${tensor_files} PROPERTIES UNITY_GROUP tensors)
  set_source_files_properties(${training_files} PROPERTIES UNITY_GROUP training)
  shardwise_link_host_backends(bench PRIVATE)
  target_link_libraries(bench PRIVATE shardwise::c shardwise::cblas shardwise::checkpoint)
  set_source_files_properties(limits.cpp PROPERTIES COMPILE_OPTIONS -march=native)
  # The hand-written step's square roots would otherwise stay scalar.
  set_source_files_properties(parallel.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
endif()
