// The state that the fake runtime, NCCL and cuBLAS share. One lock guards all of it.
//
// The emulator has no threads of its own. Enqueued work runs when a host thread waits for it, on that thread.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>
#include <vector>

#include "control.hpp"

namespace emulator {

constexpr int gpu_count = 512;
constexpr int any_gpu = -1;

/// What CUDA's handles point to. The handles' own types stay incomplete.
struct Stream;
struct Capture;

/// Work in a stream. It is tried again until it returns true.
using Operation = std::function<bool()>;
/// Adds work to a stream: at once, or else each time that the graph which captured it is launched.
using Node = std::function<void(Stream&)>;

/// The point at which a stream has done `position` operations.
struct Mark {
  Stream* stream = nullptr;
  std::size_t position = 0;
};

/// How many of each stream's captured nodes come before some point of a capture.
using CapturedWork = std::map<const Stream*, int>;

struct Stream {
  int gpu = 0;
  bool blocking = false;  // whether it synchronises with the null stream
  bool destroyed = false;
  bool running = false;
  std::deque<Operation> pending{};
  std::size_t done = 0;
  std::size_t last_communication = 0;  // the position after the last operation that other ranks may need
  std::shared_ptr<Capture> capture{};
  CapturedWork captured{};

  Mark end() { return {this, done + pending.size()}; }
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> retained;  // user objects and communicators
  bool communicates = false;
};

struct Capture {
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  const void* thread = nullptr;  // the one that began it
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  std::vector<Stream*> streams;  // the first began it
  bool invalidated = false;
};

struct Gpu {
  std::list<Stream> streams;  // never freed, as work may outlive a destroyed stream
  Stream* null_stream = nullptr;
  cudaError_t fault = cudaSuccess;
  std::condition_variable_any changed;
  std::map<std::string, KernelCounts> kernel_counts;
};

/// State that is never destroyed, as static objects and detached threads may use it while the program exits.
template <class T>
T& lasting() {
  static T* const value = new T;
  return *value;
}

// Defined in device.cpp.

std::mutex& mutex();
Gpu& gpu_at(int index);
int current_gpu();

/// Prints the message, fails the test, and makes the GPU's later calls return `error`.
void report_fault(int gpu, cudaError_t error, const std::string& message);

/// Counts a call, and holds the lock during it.
class ApiCall {
 public:
  ApiCall();
  ApiCall(const ApiCall&) = delete;
  ApiCall& operator=(const ApiCall&) = delete;
  ~ApiCall();

  /// The error that every call gives at present, or success.
  static cudaError_t standing_error();
  /// Keeps an error for `cudaGetLastError`.
  static cudaError_t finish(cudaError_t result);
};

/// Runs a user's function without the lock. It is a fault for the function to call CUDA.
void run_host_function(cudaHostFn_t function, void* data);
/// Runs it when the current call ends.
void defer_host_function(cudaHostFn_t function, void* data);

/// Runs the body of a call that frees something, which works even after a failure so that tests leak nothing.
template <class Body>
cudaError_t release_call(Body body) {
  const ApiCall scope;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return ApiCall::finish(body());
  }
}

/// Runs the body of any other call of the runtime. It returns an error code, or nothing.
template <class Body>
cudaError_t call(Body body) {
  return release_call([&] {
    if (const cudaError_t error = ApiCall::standing_error(); error != cudaSuccess) return error;
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return cudaSuccess;
    } else {
      return body();
    }
  });
}

// Defined in streams.cpp.

/// The null stream is that of the current GPU.
Stream& resolve(cudaStream_t stream);
cudaError_t submit(Stream& stream, const Node& node);
cudaError_t enqueue(Stream& stream, const Operation& operation);
/// Makes the stream's later work wait for the mark.
void order_after(Stream& stream, Mark mark);

bool reached(Mark mark);
/// Runs at most one operation towards the mark, and returns whether it has been reached.
bool advance(Mark mark);
bool advance_all(const std::vector<Mark>& marks);

/// Calls `attempt` until it returns true, and sleeps whenever that runs nothing.
void block_until(int gpu, const std::function<bool()>& attempt);
/// Calls `attempt` once. It sleeps briefly if this thread keeps polling in vain.
bool poll(int gpu, const std::function<bool()>& attempt);
void wait_for_gpu(int gpu);

// Defined in graphs.cpp.

/// Whether a capture forbids this thread to synchronise or allocate. If so, the capture is invalidated.
bool forbidden_by_capture();
/// Whether a capture that includes one of this GPU's streams is under way.
bool is_capturing_on(int gpu, bool only_blocking_streams);

// Defined in memory.cpp.

struct Pool;

struct Allocation {
  std::byte* begin = nullptr;
  std::size_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeDevice;
  int gpu = 0;
  bool live = true;  // memory from a pool or a graph is live only between its two operations in a stream
  bool owned_by_graph = false;
  Pool* pool = nullptr;
};

/// Returns null if the host has too little memory.
Allocation* allocate(std::size_t bytes, cudaMemoryType type, int gpu);
/// Registers memory that the emulator itself owns.
void add_allocation(const Allocation& allocation);
void release(Allocation& allocation);
/// The allocation, live or not, that holds an address.
Allocation* find_allocation(const void* pointer);
/// Why work on `gpu` may not touch these bytes now, if it may not.
std::optional<std::string> access_problem(int gpu, const void* pointer, std::size_t bytes);
/// Reports that as a fault of `what`. Returns whether the access is allowed.
bool check_access(int gpu, const void* pointer, std::size_t bytes, const char* what);

// Defined in pools.cpp.

/// Each synchronisation makes the GPU's pools give back what they hold above their thresholds.
void trim_pools(int gpu);
void return_to_pool(Allocation& allocation);

}  // namespace emulator
