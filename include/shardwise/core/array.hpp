// A growing array of plain values that keeps its memory between calls.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

#include "bits.hpp"

namespace shardwise::detail {

/// The untyped part, compiled once. Each `std::vector` of another type would add to every user's build time.
class ArrayBytes {
 public:
  ArrayBytes() = default;
  ArrayBytes(ArrayBytes&& other) noexcept { swap(other); }
  ArrayBytes& operator=(ArrayBytes&& other) noexcept {
    swap(other);
    return *this;
  }
  ~ArrayBytes() { ::operator delete(data_); }

 protected:
  [[gnu::noinline]] void grow(std::size_t bytes, std::size_t kept) {
    const std::size_t capacity = larger(bytes, larger<std::size_t>(2 * capacity_, 256));
    void* data = ::operator new(capacity);
    if (kept > 0) std::memcpy(data, data_, kept);
    ::operator delete(std::exchange(data_, data));
    capacity_ = capacity;
  }

  void* data_ = nullptr;
  std::size_t capacity_ = 0;  // in bytes
  std::size_t size_ = 0;      // in elements

 private:
  void swap(ArrayBytes& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    std::swap(size_, other.size_);
  }
};

template <class T>
class Array : ArrayBytes {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }
  [[nodiscard]] T* begin() const { return data(); }
  [[nodiscard]] T* end() const { return data() + size_; }
  [[nodiscard]] int size() const { return static_cast<int>(size_); }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  T& operator[](std::size_t index) const { return data()[index]; }

  [[nodiscard]] T& back() const { return data()[size_ - 1]; }

  void clear() { size_ = 0; }

  void reserve(std::size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T), size_ * sizeof(T));
  }

  /// New elements are not initialised.
  T* resize(std::size_t count) {
    reserve(count);
    size_ = count;
    return data();
  }

  void assign(std::size_t count, const T& value) {
    resize(count);
    for (T& element : *this) element = value;
  }

  T& push_back(const T& value) {
    reserve(size_ + 1);
    return *new (static_cast<void*>(data() + size_++)) T(value);
  }
};

}  // namespace shardwise::detail
