set(cuda_sources norm.cu laws.cu)

# The host compiler builds the same sources against the stand-ins, through files that only include them.
set(standin_sources standin/runtime.cpp standin/nccl.cpp host_code.cpp)
foreach(source IN LISTS cuda_sources ITEMS counted.cu)
  file(CONFIGURE OUTPUT ${source}.cpp CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/${source}\"  // NOLINT\n")
  list(APPEND standin_sources ${CMAKE_CURRENT_BINARY_DIR}/${source}.cpp)
endforeach()
add_test_program(cuda_standin -O0 ${standin_sources})
target_include_directories(cuda_standin BEFORE PRIVATE standin)
add_check(cuda.standin COMMAND cuda_standin LABELS asan)
add_dependencies(asan_programs cuda_standin)

if(NOT SHARDWISE_HAS_NVCC)
  add_skipped(cuda.gpu "it needs nvcc, NCCL and a GPU; see tests/gpu.sh")
  set_tests_properties(cuda.gpu PROPERTIES LABELS nvcc)
  return()
endif()

# Built with fast-math, as results must not depend on it.
add_test_program(cuda_tests -O1 ${cuda_sources} host_code.cpp)
target_link_libraries(cuda_tests PRIVATE shardwise::nccl shardwise::cublas)
target_compile_options(cuda_tests PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
set(if_gpu ${CMAKE_CURRENT_SOURCE_DIR}/if_gpu.sh)
add_check(cuda.gpu COMMAND ${if_gpu} with $<TARGET_FILE:cuda_tests> ENVIRONMENT RANK=0 WORLD_SIZE=1 LABELS nvcc)
add_check(cuda.no_driver COMMAND ${if_gpu} without $<TARGET_FILE:cuda_tests> "--test-suite=no driver" --no-skip
          LABELS nvcc)
add_dependencies(cuda_programs cuda_tests)
