# All that does not depend on the device. It only starts and ends a run, so it is not worth optimising.
add_library(transformer_setup STATIC hugging_face.cpp settings.cpp)
target_compile_options(transformer_setup PRIVATE -O0)
target_link_libraries(transformer_setup PUBLIC example_job shardwise::checkpoint)

if(TARGET shardwise::cblas)
  add_executable(train_transformer main.cpp)
  target_link_libraries(train_transformer PRIVATE transformer_setup shardwise::cblas)
  set_target_properties(train_transformer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endif()

if(SHARDWISE_HAS_NVCC AND TARGET shardwise::cublas)
  # The tests link this object to an emulator, so it names no runtime and has only PTX, uncompressed. The driver
  # compiles that for any GPU from sm_80 on.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  add_library(transformer_cuda OBJECT main.cu)
  set_target_properties(transformer_cuda PROPERTIES CUDA_ARCHITECTURES 80-virtual)
  target_compile_options(transformer_cuda PRIVATE --no-compress)
  target_include_directories(transformer_cuda SYSTEM PRIVATE ${SHARDWISE_NCCL_INCLUDE})
  target_link_libraries(transformer_cuda PUBLIC transformer_setup)

  add_executable(train_transformer_cuda)
  target_link_libraries(train_transformer_cuda PRIVATE transformer_cuda shardwise::nccl shardwise::cublas)
  set_target_properties(train_transformer_cuda PROPERTIES LINKER_LANGUAGE CXX
                                                          RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  add_dependencies(cuda_programs train_transformer_cuda)
endif()
