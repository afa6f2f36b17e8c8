foreach(example quickstart same_norm)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE shardwise::shardwise)
endforeach()

find_package(Eigen3 QUIET)
if(TARGET Eigen3::Eigen)
  add_executable(eigen eigen.cpp)
  target_link_libraries(eigen PRIVATE shardwise::shardwise Eigen3::Eigen)
endif()

if(TARGET shardwise::mpi AND TARGET shardwise::checkpoint)
  enable_language(C)
  add_executable(c_trainer c_trainer/main.c)
  target_link_libraries(c_trainer PRIVATE shardwise::c)
  set_target_properties(c_trainer PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
  target_compile_options(c_trainer PRIVATE -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
endif()

if(SHARDWISE_HAS_NVCC)
  add_executable(offload offload.cu)
  target_link_libraries(offload PRIVATE shardwise::nccl)
  add_dependencies(cuda_programs offload)
endif()

find_package(cxxopts 3.1 CONFIG QUIET)
if(NOT TARGET cxxopts::cxxopts)
  message(STATUS "Skipping the examples that take flags: cxxopts was not found (on Debian, libcxxopts-dev)")
  return()
endif()

# Flags and files take no time to run, and build several times quicker unoptimised.
add_library(example_input STATIC common/flags.cpp common/text.cpp)
target_compile_options(example_input PRIVATE -O0)
target_compile_definitions(example_input PRIVATE SHARDWISE_DOCS="${PROJECT_SOURCE_DIR}/docs")
target_link_libraries(example_input PRIVATE cxxopts::cxxopts)

add_library(example_job STATIC common/job.cpp)
target_link_libraries(example_job PUBLIC example_input shardwise::shardwise)
shardwise_link_host_backends(example_job PRIVATE)

add_executable(existing_trainer existing_trainer/main.cpp)
target_link_libraries(existing_trainer PRIVATE example_job)
if(TARGET shardwise::checkpoint)
  target_link_libraries(existing_trainer PRIVATE shardwise::checkpoint)
  target_compile_definitions(existing_trainer PRIVATE WITH_CHECKPOINT)

  # Only the torch suite has a model to give it, so ordinary builds spend no time on it.
  add_executable(convert_checkpoint EXCLUDE_FROM_ALL convert_checkpoint.cpp)
  target_link_libraries(convert_checkpoint PRIVATE example_job shardwise::checkpoint)

  add_subdirectory(transformer)
endif()
