find_package(doctest REQUIRED)
find_package(Python3 REQUIRED)
option(SHARDWISE_UNITY "Compile test files together, so that they share the cost of the library's code" ON)
set(mpirun ${PROJECT_SOURCE_DIR}/scripts/mpirun.sh)

# A program that cannot run here exits with 77, which CTest lists as skipped.
function(add_check name)
  cmake_parse_arguments(PARSE_ARGV 1 check "" "" "COMMAND;ENVIRONMENT;LABELS")
  add_test(NAME ${name} COMMAND ${check_COMMAND})
  set(environment OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 ${sanitizer_environment} ${check_ENVIRONMENT})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS "${check_LABELS}" ENVIRONMENT "${environment}")
endfunction()

function(add_skipped name reason)
  add_check(${name} COMMAND sh -c "echo 'skipped: ${reason}' && exit 77")
endfunction()

function(add_on_each_backend program)
  add_check(${program}.threads COMMAND ${program} LABELS ${ARGN})
  foreach(backend gloo mpi)
    set(launcher "")
    if(backend STREQUAL "mpi")
      set(launcher ${mpirun} -n 4)
    endif()
    if(TARGET shardwise::${backend})
      add_check(${program}.${backend} COMMAND ${launcher} $<TARGET_FILE:${program}> LABELS ${backend}
                ENVIRONMENT SHARDWISE_TEST_BACKEND=${backend})
    else()
      add_skipped(${program}.${backend} "${backend} was not found")
    endif()
  endforeach()
endfunction()

# These run on threads. One of them repeats the program's own test on threads, which is then left to the sanitizers.
function(add_on_each_instruction_set program)
  foreach(isa avx512 avx2 neon baseline)
    add_check(${program}.${isa} COMMAND ${program} ENVIRONMENT SHARDWISE_ISA=${isa} LABELS ${ARGN})
  endforeach()
  if(TEST ${program}.threads AND NOT SHARDWISE_SANITIZE)
    set_tests_properties(${program}.threads PROPERTIES DISABLED ON)
  endif()
endfunction()

add_library(test_support OBJECT support/main.cpp support/allocations.cpp)
target_link_libraries(test_support PUBLIC doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_options(test_support PRIVATE -O0)
# Under clang, doctest 2.4.9 includes <ciso646>, which libstdc++ 16 answers with a #warning.
target_compile_options(test_support PUBLIC $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-cpp>)
shardwise_link_host_backends(test_support PUBLIC)
if(SHARDWISE_SANITIZE STREQUAL "thread")
  # The tests replace operator new, which only the shared form of this runtime allows.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE)
  target_link_options(test_support PUBLIC -shared-libsan LINKER:-rpath,${resources}/lib/linux)
  # Archer tells the sanitizer of OpenMP's barriers.
  set(sanitizer_environment OMP_TOOL_LIBRARIES=${resources}/../../libarcher.so
                            TSAN_OPTIONS=ignore_noninstrumented_modules=1:allow_addr2line=1)
endif()

function(add_test_program name optimisation)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  # Most of the time goes to the library's code, which files that are compiled together share.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${SHARDWISE_UNITY} UNITY_BUILD_BATCH_SIZE 11)
  if(NOT SHARDWISE_SANITIZE)
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${optimisation}>")
  endif()
endfunction()

# The tests instantiate most of the library's templates, which is where these warnings would arise.
function(check_library_warnings program header)
  if(SHARDWISE_UNITY)
    target_compile_options(${program} PRIVATE -Wshadow -Wconversion "SHELL:-include shardwise/${header}"
                                              "SHELL:-include ${PROJECT_SOURCE_DIR}/tests/support/warnings.hpp")
  endif()
endfunction()

# Tests of logic build unoptimised, which is several times quicker. Tests of arithmetic build as users do.
add_test_program(unit_tests -O0 core/types.cpp comm/threads.cpp comm/scale.cpp norm/field_cases.cpp norm/contracts.cpp
                 core/overlap.cpp interop/adapters.cpp)
find_package(CUDAToolkit QUIET)
find_path(MDSPAN_INCLUDE cuda/std/mdspan HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl)
if(MDSPAN_INCLUDE)
  target_include_directories(unit_tests SYSTEM PRIVATE ${MDSPAN_INCLUDE})
endif()
add_on_each_backend(unit_tests asan tsan)

set(math_sources math/moving.cpp comm/submesh.cpp comm/plans.cpp math/contracts.cpp train/step.cpp train/parallel.cpp
                 train/parallel_layouts.cpp misuse/lifetimes.cpp misuse/parallel.cpp misuse/optimizer.cpp)
# These are about arithmetic and errors, not threads, so they would not repay ThreadSanitizer's time.
if(NOT SHARDWISE_SANITIZE STREQUAL "thread")
  list(APPEND math_sources math/local.cpp math/layer.cpp train/contracts.cpp train/edges.cpp train/transformer.cpp manual.cpp
                           misuse/agreement.cpp misuse/layers.cpp misuse/precision.cpp train/manual.cpp)
endif()
add_test_program(math_tests -O0 ${math_sources})
target_link_libraries(math_tests PRIVATE shardwise::cblas)
check_library_warnings(math_tests train.hpp)
add_on_each_backend(math_tests asan tsan)
add_on_each_instruction_set(math_tests)

if(NOT SHARDWISE_UNITY)
  # CMake's own prologue would make these system headers, which hides every warning in them.
  set(CMAKE_PCH_PROLOGUE "")
  foreach(program unit_tests math_tests)
    target_precompile_headers(${program} PRIVATE support/ranks.hpp)
  endforeach()
endif()

add_test_program(exactness -O2 norm/exactness.cpp)
if(SHARDWISE_SANITIZE)
  # This is the one program whose run repays optimising under a sanitizer.
  target_compile_options(exactness PRIVATE -O1)
endif()
add_on_each_backend(exactness)
add_on_each_instruction_set(exactness asan)

# clang has deprecated -Ofast.
set(fast_math $<IF:$<CXX_COMPILER_ID:GNU>,-Ofast,-ffast-math>)
add_test_program(exactness_fast_math "-O3;${fast_math}" norm/exactness.cpp)
target_link_options(exactness_fast_math PRIVATE ${fast_math})
add_on_each_instruction_set(exactness_fast_math slow)

add_custom_target(main_programs DEPENDS unit_tests math_tests exactness)
add_custom_target(asan_programs DEPENDS unit_tests math_tests exactness)
add_custom_target(tsan_programs DEPENDS unit_tests math_tests)

# clang's fast-math goes further than g++'s.
add_check(exactness_fast_math.clang LABELS slow COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/other_toolchain.sh clang)

if(TARGET shardwise::mpi AND TARGET shardwise::gloo)
  add_executable(victim faults/victim.cpp)
  target_compile_options(victim PRIVATE -O1)
  shardwise_link_host_backends(victim PRIVATE)
  add_dependencies(main_programs victim)
  add_check(faults COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/faults/check.py $<TARGET_FILE:victim> -v
            LABELS mpi)
  # Its time-outs are short, so it must not wait for a core.
  set_tests_properties(faults PROPERTIES RUN_SERIAL ON)
else()
  add_skipped(faults "MPI or Gloo was not found")
endif()

add_subdirectory(checkpoint)
add_subdirectory(optimizers)
add_subdirectory(cuda)

set(header_flags "")
foreach(component mpi cblas nccl)
  if(TARGET shardwise::${component})
    set(directories "$<TARGET_PROPERTY:shardwise::${component},INTERFACE_INCLUDE_DIRECTORIES>")
    list(APPEND header_flags "-idirafter$<JOIN:${directories},$<SEMICOLON>-idirafter>")
  endif()
endforeach()
if(TARGET shardwise::nccl)
  list(APPEND header_flags -DWITH_CUDA)
endif()
foreach(compiler g++ clang++-22)
  # g++ also finds a missing standard include, so one compiler is enough for the inner headers.
  set(modes misuse public)
  if(compiler STREQUAL "g++")
    list(APPEND modes every)
  endif()
  foreach(mode ${modes})
    add_test(NAME compile.${mode}.${compiler} COMMAND_EXPAND_LISTS
             COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/compile/check.py ${mode} ${compiler} "${header_flags}")
    set_tests_properties(compile.${mode}.${compiler} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endforeach()
# g++ cannot precompile instantiations, so its cases of misuse take longer than clang's.
set_tests_properties(compile.public.g++ compile.misuse.g++ PROPERTIES LABELS slow)
set_tests_properties(compile.every.g++ compile.public.clang++-22 PROPERTIES LABELS headers)

add_check(layers COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/compile/layers.py)
add_check(element_table COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/compile/element_table.py
          ${CMAKE_CXX_COMPILER})
add_check(snippets COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/scripts/snippets.py --check)
add_check(gpu_script COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/gpu_script.py)
add_check(packaging COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/packaging/check.sh LABELS slow)
# The longest tests start first, so that none runs alone at the end.
set_tests_properties(math_tests.gloo compile.misuse.g++ compile.misuse.clang++-22 packaging PROPERTIES COST 100)
if(SHARDWISE_EXAMPLES)
  add_check(examples COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/examples.py ${PROJECT_BINARY_DIR}/examples
            LABELS slow)
endif()
