find_package(benchmark REQUIRED)

add_executable(bench harness.cpp limits.cpp norm.cpp)
target_link_libraries(bench PRIVATE benchmark::benchmark shardwise::mpi shardwise::gloo shardwise::cblas)
target_compile_definitions(bench PRIVATE SHARDWISE_BENCH_MODELS="${CMAKE_CURRENT_SOURCE_DIR}/models.txt")
set_source_files_properties(limits.cpp PROPERTIES COMPILE_OPTIONS -march=native)
