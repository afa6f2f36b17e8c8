foreach(example quickstart same_norm)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE shardwise::shardwise)
endforeach()

add_library(example_job INTERFACE)
target_compile_definitions(example_job INTERFACE SHARDWISE_DOCS="${PROJECT_SOURCE_DIR}/docs")
shardwise_link_host_backends(example_job INTERFACE)

add_executable(existing_trainer existing_trainer/main.cpp)
target_link_libraries(existing_trainer PRIVATE example_job)
