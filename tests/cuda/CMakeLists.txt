# These run both on a GPU and on the emulator.
set(norm_sources norm.cu shapes.cu host_code.cpp)
set(training_sources graphs.cu step.cu parallel.cu checkpoint.cu optimizers.cu manual.cu)
# These use emulator/control.hpp, so they run only on the emulator.
set(emulator_only_sources counted.cu costs.cu nccl_rules.cpp)
# These test the emulator itself, and use none of the library.
set(emulator_test_sources emulator/tests/interpreter.cu emulator/tests/instructions.cu emulator/tests/runtime.cpp
                          emulator/tests/nccl.cpp)

if(NOT SHARDWISE_HAS_NVCC)
  add_skipped(cuda "the CUDA tests need nvcc and NCCL; run tests/run.sh cuda")
  set_tests_properties(cuda PROPERTIES LABELS "nvcc;asan")
  return()
endif()

add_subdirectory(emulator)
# Each program names its runtime, so that the same objects link to the real one and to the emulator.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# nvcc spends half a minute on the library in each unit, so files share units. The norm's tests keep their own, which
# shows that cuda.cuh is enough for them, and that two units with the same kernels link and run together.
set_source_files_properties(${training_sources} counted.cu costs.cu PROPERTIES UNITY_GROUP training)
set_source_files_properties(norm.cu shapes.cu PROPERTIES UNITY_GROUP norm)
set_source_files_properties(laws.cu c_interface.cu PROPERTIES UNITY_GROUP laws)

# The emulator reads the PTX from the program itself, so it must not be compressed.
function(add_cuda_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}" UNITY_BUILD ${SHARDWISE_UNITY}
                                           UNITY_BUILD_MODE GROUP)
  target_link_libraries(${name} PUBLIC test_support shardwise::checkpoint)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${SHARDWISE_NCCL_INCLUDE})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0> $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
endfunction()

function(add_cuda_program name)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} test_support)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  add_dependencies(cuda_programs ${name})
endfunction()

add_cuda_objects(cuda_report_faults OFF report_faults.cpp)
add_cuda_objects(cuda_on_emulator OFF on_emulator.cpp)
add_cuda_objects(cuda_on_hardware OFF on_hardware.cpp)
set(emulated cuda_emulator cuda_report_faults)

# Results must not depend on fast-math. This build makes real code too, which fails on a spill, and compute_90 PTX.
function(add_fast_math_objects name architectures)
  add_cuda_objects(${name} "${architectures}" ${ARGN})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--use_fast_math>)
endfunction()

add_fast_math_objects(cuda_fast_math "${CMAKE_CUDA_ARCHITECTURES}" ${norm_sources} laws.cu c_interface.cu)
add_cuda_program(cuda_tests cuda_fast_math cuda_on_hardware shardwise::nccl shardwise::cublas)
add_cuda_program(cuda_emulated_fast_math cuda_fast_math cuda_on_emulator ${emulated})

# Both programs take the object of shardwise::c, since that target would bring the real runtime along. Its host code is
# not what they test, and optimising it would take minutes.
target_compile_definitions(cuda_fast_math PRIVATE $<TARGET_PROPERTY:shardwise_c,INTERFACE_COMPILE_DEFINITIONS>)
target_compile_options(shardwise_c PRIVATE --no-compress --use_fast_math -Xcompiler=-O0)
foreach(program cuda_tests cuda_emulated_fast_math)
  target_sources(${program} PRIVATE $<TARGET_OBJECTS:shardwise_c>)
endforeach()

# The norm's tests are always in both builds. Each of the others is in one, unless this option is on.
option(SHARDWISE_EVERY_CUDA_BUILD "Build every CUDA test both with and without fast-math" OFF)
set(plain_sources ${norm_sources} ${training_sources} ${emulator_only_sources})
if(SHARDWISE_EVERY_CUDA_BUILD)
  add_fast_math_objects(cuda_fast_math_training "${CMAKE_CUDA_ARCHITECTURES}" ${training_sources})
  add_fast_math_objects(cuda_fast_math_counted 90-virtual ${emulator_only_sources})
  target_link_libraries(cuda_tests PRIVATE cuda_fast_math_training)
  target_link_libraries(cuda_emulated_fast_math PRIVATE cuda_fast_math_training cuda_fast_math_counted)
  list(APPEND plain_sources laws.cu)
endif()

# This build is for sm_80, and puts the host code under AddressSanitizer.
add_cuda_objects(cuda_plain 80 ${plain_sources})
target_compile_options(cuda_plain PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>-fsanitize=address)
target_link_options(cuda_plain PUBLIC -fsanitize=address)
add_cuda_program(cuda_emulated cuda_plain cuda_on_emulator ${emulated})

add_cuda_objects(cuda_emulator_test_objects 90-virtual ${emulator_test_sources})
add_cuda_program(cuda_emulator_tests cuda_emulator_test_objects ${emulated})

foreach(program emulator_tests emulated emulated_fast_math)
  add_check(cuda.${program} COMMAND cuda_${program} LABELS nvcc)
endforeach()
if(TARGET transformer_cuda)
  add_executable(cuda_emulated_transformer)
  target_link_libraries(cuda_emulated_transformer PRIVATE transformer_cuda cuda_emulator)
  set_target_properties(cuda_emulated_transformer PROPERTIES LINKER_LANGUAGE CXX OUTPUT_NAME train_transformer)
  add_dependencies(cuda_programs cuda_emulated_transformer)
  add_check(cuda.transformer LABELS nvcc COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/tests/examples.py
            ${CMAKE_CURRENT_BINARY_DIR} LlamaOnEitherDevice)
else()
  add_skipped(cuda.transformer "the Llama example was not built; it needs cxxopts")
  set_tests_properties(cuda.transformer PROPERTIES LABELS nvcc)
endif()
if(TARGET kernel_counts AND SHARDWISE_EVERY_CUDA_BUILD)
  add_check(cuda.kernel_counts COMMAND kernel_counts LABELS nvcc)
endif()
set(if_gpu ${CMAKE_CURRENT_SOURCE_DIR}/if_gpu.sh)
add_check(cuda.gpu COMMAND ${if_gpu} with $<TARGET_FILE:cuda_tests> ENVIRONMENT RANK=0 WORLD_SIZE=1 LABELS nvcc)
add_check(cuda.no_driver COMMAND ${if_gpu} without $<TARGET_FILE:cuda_tests> "--test-suite=no driver" --no-skip
          LABELS nvcc)
