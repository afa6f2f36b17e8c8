// Where memory lives, as types, and a span of CUDA memory that needs no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct CUevent_st;
struct CUstream_st;

namespace shardwise {

/// The device of tensors in host memory.
struct Cpu {
  static constexpr const char* name = "cpu";  ///< Its name in messages.
};

/// The device of tensors that a GPU works on.
struct Cuda {
  static constexpr const char* name = "cuda";  ///< Its name in messages.
};

/// The same type as `cudaStream_t`.
using CudaStream = CUstream_st*;

/// Device, pinned or managed memory, and the stream on which the trainer uses it.
/// It is not a range, so that host code cannot iterate over it by accident.
template <class T>
class CudaSpan {
 public:
  /// The type of the elements, which is const for read-only memory.
  using element_type = T;

  CudaSpan() = default;
  /// Refers to the `count` elements at `pointer`, which the trainer uses on `stream`. It checks nothing.
  CudaSpan(T* pointer, std::size_t count, CudaStream stream) : data_(pointer), size_(count), stream_(stream) {}

  /// Returns the address of the first element.
  [[nodiscard]] T* data() const { return data_; }
  /// Returns the number of elements.
  [[nodiscard]] std::size_t size() const { return size_; }
  /// Returns the stream on which the trainer uses the elements.
  [[nodiscard]] CudaStream stream() const { return stream_; }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
  CudaStream stream_ = nullptr;
};

/// Returns a span of the `count` elements at `pointer`, which the trainer uses on `stream`. It checks nothing.
template <class T>
CudaSpan<T> cuda_span(T* pointer, std::size_t count, CudaStream stream = nullptr) {
  return {pointer, count, stream};
}

/// Where a pointer really points, as the CUDA runtime tells it.
struct MemoryLocation {
  /// The kinds of memory that CUDA tells apart.
  enum class Kind : std::uint8_t {
    pageable,  ///< Ordinary host memory.
    pinned,    ///< Page-locked host memory, which a GPU can address.
    managed,   ///< Unified memory, which moves between the host and a GPU.
    device     ///< The memory of one GPU.
  };
  Kind kind = Kind::pageable;  ///< The kind of memory.
  int gpu = 0;                 ///< For device or managed memory, the number of its GPU.
};

namespace detail {

template <class T>
inline constexpr bool is_cuda_span = false;
template <class T>
inline constexpr bool is_cuda_span<CudaSpan<T>> = true;

/// The stream that a mesh works on, and its ways of waiting for that stream, or for an event, within a time-out.
class WorkStream {
 public:
  virtual CudaStream stream() = 0;
  virtual int gpu() = 0;
  virtual void wait() = 0;
  virtual void wait_for(CUevent_st* event) = 0;

 protected:
  ~WorkStream() = default;
};

}  // namespace detail
}  // namespace shardwise
