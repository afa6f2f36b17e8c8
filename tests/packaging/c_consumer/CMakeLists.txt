# A trainer in C and C++17 that uses the C interface, installed or fetched.
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)

if(SHARDWISE_URL)
  set(SHARDWISE_C_COMPONENTS "")
  include(FetchContent)
  FetchContent_Declare(shardwise GIT_REPOSITORY ${SHARDWISE_URL} GIT_TAG main)
  FetchContent_MakeAvailable(shardwise)
else()
  find_package(shardwise 0.1 REQUIRED COMPONENTS c mpi checkpoint)
  target_compile_definitions(shardwise_c INTERFACE HAS_MPI_AND_CHECKPOINT)
endif()

add_executable(consumer main.c old_standard.cpp)
target_link_libraries(consumer PRIVATE shardwise::c)
