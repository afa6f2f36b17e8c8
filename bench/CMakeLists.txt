find_package(benchmark REQUIRED)

function(add_benchmark name)
  add_executable(${name} harness.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE benchmark::benchmark shardwise::shardwise)
endfunction()

if(SHARDWISE_HAS_NVCC)
  add_benchmark(bench_gpu gpu.cu)
  add_dependencies(cuda_programs bench_gpu)
endif()

if(TARGET shardwise::mpi AND TARGET shardwise::gloo AND TARGET shardwise::cblas)
  add_benchmark(bench limits.cpp math.cpp norm.cpp scale.cpp train.cpp)
  shardwise_link_host_backends(bench PRIVATE)
  target_link_libraries(bench PRIVATE shardwise::cblas)
  set_source_files_properties(limits.cpp PROPERTIES COMPILE_OPTIONS -march=native)
endif()
