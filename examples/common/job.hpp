// Starting a trainer's ranks, and reporting its errors.
#pragma once

#include <cstdio>
#include <exception>
#include <functional>
#include <shardwise/backends/any_host.hpp>
#include <string>

/// Calls `body(backend)` on `ranks` threads, or once in each process that a launcher started.
void start_ranks(const std::string& backend, int ranks,
                 const std::function<void(const shardwise::AnyHostBackend&)>& body);

template <class Main>
int report_errors(const Main& run) {
  try {
    run();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
