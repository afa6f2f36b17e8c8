if(NOT TARGET shardwise::checkpoint)
  add_skipped(checkpoint_tests "nlohmann/json or xxHash was not found")
  return()
endif()

add_test_program(checkpoint_tests -O0 layouts.cpp resume.cpp misuse.cpp manual.cpp)
# Each file would spend most of its time on the same headers.
set_target_properties(checkpoint_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_sources(checkpoint_tests PRIVATE released.cpp)
target_compile_definitions(checkpoint_tests PRIVATE VERSION_1_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/version_1")
target_link_libraries(checkpoint_tests PRIVATE shardwise::checkpoint)
check_library_warnings(checkpoint_tests checkpoint.hpp)
add_on_each_backend(checkpoint_tests asan tsan)
add_dependencies(main_programs checkpoint_tests)
add_dependencies(asan_programs checkpoint_tests)
add_dependencies(tsan_programs checkpoint_tests)

# Only the torch suite builds and runs this.
add_executable(known_checkpoint EXCLUDE_FROM_ALL ../interop/known_checkpoint.cpp)
target_link_libraries(known_checkpoint PRIVATE shardwise::checkpoint)
target_compile_options(known_checkpoint PRIVATE -O0)

# These are about files and not about threads, so they would not repay ThreadSanitizer's time.
if(NOT SHARDWISE_SANITIZE STREQUAL "thread")
  target_sources(checkpoint_tests PRIVATE reading.cpp bad_files.cpp saving.cpp system_calls.cpp)
  # The C interface is compared with the C++ one, whose code this program has already.
  target_sources(checkpoint_tests PRIVATE ../c/agrees.cpp ../c/misuse.cpp)
  target_link_libraries(checkpoint_tests PRIVATE shardwise::c)
  # As in the other tests of logic, optimising would triple the time to build.
  target_compile_options(shardwise_c PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  foreach(call open pread pwrite fsync rename unlink mkdir lstat flock faccessat)
    target_link_options(checkpoint_tests PRIVATE LINKER:--wrap=${call})
  endforeach()
endif()
# The sanitizers need more address space than a memory cap leaves.
if(NOT SHARDWISE_SANITIZE)
  target_sources(checkpoint_tests PRIVATE processes.cpp)
  add_check(checkpoint_tests.processes COMMAND checkpoint_tests --test-suite=processes --no-skip)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_executable(checkpoint_fuzz EXCLUDE_FROM_ALL fuzz.cpp)
  target_link_libraries(checkpoint_fuzz PRIVATE shardwise::checkpoint)
  # A short run spends its time in the file system, so optimising would cost more than it saves.
  target_compile_options(checkpoint_fuzz PRIVATE -O0 -fsanitize=fuzzer)
  target_link_options(checkpoint_fuzz PRIVATE -fsanitize=fuzzer)
  if(SHARDWISE_SANITIZE MATCHES "address")
    add_check(checkpoint_fuzz COMMAND checkpoint_fuzz -seed=1 -runs=5000 -verbosity=0 LABELS asan)
    add_dependencies(asan_programs checkpoint_fuzz)
  endif()
endif()
