cmake_minimum_required(VERSION 4.4)
file(STRINGS include/shardwise/version.h version REGEX "^#define SHARDWISE_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version "." version)
project(shardwise VERSION ${version} DESCRIPTION "Collective-aware tensor math" LANGUAGES CXX)

include(GNUInstallDirs)
include(cmake/shardwise-components.cmake)
include(cmake/shardwise-c.cmake)

add_library(shardwise INTERFACE)
add_library(shardwise::shardwise ALIAS shardwise)
target_include_directories(shardwise INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The headers are C++20 because .cu files include them, and CUDA 12.8 and 13.0 have no later standard.
target_compile_features(shardwise INTERFACE cxx_std_20)
# That feature does not raise a target's own, older CUDA_STANDARD.
target_compile_options(shardwise INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
shardwise_link_threads(shardwise)

# As a subproject, each component whose dependency is present gets its target.
foreach(component IN LISTS SHARDWISE_COMPONENTS)
  shardwise_add_component(${component} GLOBAL)
endforeach()

option(SHARDWISE_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})
if(SHARDWISE_INSTALL)
  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/shardwise)
  write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
  install(DIRECTORY include/shardwise TYPE INCLUDE)
  install(TARGETS shardwise EXPORT shardwise-targets)
  install(EXPORT shardwise-targets NAMESPACE shardwise:: DESTINATION ${package_dir})
  install(FILES cmake/shardwise-config.cmake cmake/shardwise-components.cmake cmake/shardwise-c.cmake
                ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION ${package_dir})
endif()

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests" ON)
  option(SHARDWISE_EXAMPLES "Build the examples" ${BUILD_TESTING})
  option(SHARDWISE_BENCHMARKS "Build the benchmarks" OFF)
  if(BUILD_TESTING OR SHARDWISE_EXAMPLES OR SHARDWISE_BENCHMARKS)
    include(cmake/development.cmake)
  endif()
endif()

# This comes after the project's own settings, which then apply to it too.
shardwise_add_c_library()

if(PROJECT_IS_TOP_LEVEL)
  target_compile_options(shardwise_c PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wshadow;-Wconversion>")
  if(SHARDWISE_EXAMPLES)
    add_subdirectory(examples)
  endif()
  if(SHARDWISE_BENCHMARKS)
    add_subdirectory(bench)
  endif()
  if(BUILD_TESTING)
    enable_testing()
    add_subdirectory(tests)
  endif()
endif()
