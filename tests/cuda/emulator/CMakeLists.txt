# Programs link this in place of the CUDA runtime, NCCL and cuBLAS. It uses only their headers.
add_library(cuda_emulator OBJECT
  cublas.cpp device.cpp events.cpp graphs.cpp kernels.cpp memory.cpp nccl_communicators.cpp nccl_transfers.cpp
  nvtx.cpp pools.cpp streams.cpp
  ptx/control_rules.cpp ptx/conversion_rules.cpp ptx/decoder.cpp ptx/execute.cpp ptx/float_rules.cpp
  ptx/integer_rules.cpp ptx/loader.cpp ptx/memory_rules.cpp ptx/module.cpp)
target_compile_features(cuda_emulator PUBLIC cxx_std_20)
# The host must not fuse operations that the PTX keeps apart.
target_compile_options(cuda_emulator PRIVATE -O2 -ffp-contract=off)
target_include_directories(cuda_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${SHARDWISE_NCCL_INCLUDE})
target_link_libraries(cuda_emulator PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Every file reads the same standard headers, which is most of their build time.
set_target_properties(cuda_emulator PROPERTIES UNITY_BUILD ${SHARDWISE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
