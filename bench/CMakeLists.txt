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
  add_dependencies(cuda_programs kernel_counts)
endif()

if(TARGET shardwise::mpi AND TARGET shardwise::gloo AND TARGET shardwise::cblas AND TARGET shardwise::checkpoint)
  add_benchmark(bench adaptive.cpp checkpoint.cpp layers.cpp limits.cpp lists.cpp math.cpp norm.cpp optimizers.cpp parallel.cpp
                scale.cpp sharded.cpp train.cpp)
  shardwise_link_host_backends(bench PRIVATE)
  target_link_libraries(bench PRIVATE shardwise::cblas shardwise::checkpoint)
  set_source_files_properties(limits.cpp PROPERTIES COMPILE_OPTIONS -march=native)
  # The hand-written step's square roots would otherwise stay scalar.
  set_source_files_properties(parallel.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
endif()
