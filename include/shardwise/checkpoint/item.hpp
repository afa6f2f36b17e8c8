// This rank's part of one entry of a checkpoint, and how its elements get to and from a buffer on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "../train/state_dict.hpp"
#include "block.hpp"
#include "header.hpp"

namespace shardwise::detail {

/// Host memory that grows as needed, and keeps nothing when it does.
class GrowingBuffer {
 public:
  using Allocate = Storage (*)(std::size_t, CudaStream);

  explicit GrowingBuffer(Allocate allocate = Local<Cpu>::allocate) : allocate_(allocate) {}

  std::byte* with_room_for(std::int64_t bytes) {
    if (bytes > capacity_ || !storage_) {
      storage_ = {};
      storage_ = allocate_(bytes, nullptr);
      capacity_ = bytes;
    }
    return static_cast<std::byte*>(storage_.get());
  }

 private:
  Allocate allocate_;
  Storage storage_;
  std::int64_t capacity_ = 0;
};

inline void convert_elements(const StoredType& from_type, const void* from, const StoredType& to_type, void* to,
                             std::int64_t count) {
  if (!from_type.dtype || !to_type.dtype) fail({"only floating-point tensors can be converted"});
  const DType target_type = *to_type.dtype;
  const CombineKernel kernel = with_number(*from_type.dtype, [&](auto source) {
    return with_number(target_type, [](auto target) -> CombineKernel {
      if constexpr (std::is_same_v<decltype(source), decltype(target)>) {
        return nullptr;
      } else {
        return Local<Cpu>::combine<decltype(source), decltype(target)>;
      }
    });
  });
  kernel({.first = static_cast<const std::byte*>(from), .count = count, .out = to}, {{.chosen = 1}, nullptr});
}

struct Item {
  std::string name;  // in the checkpoint
  /// One of these is not null, until a snapshot takes the elements.
  const StateData* tensor = nullptr;
  const StateValue* value = nullptr;
  const StoredType* type = nullptr;         // in memory
  const StoredType* stored_type = nullptr;  // in the checkpoint
  Extents shape{};                          // of the whole tensor
  Coverage coverage{};
  Block block{};
  /// Its elements, if they are dense and on the host.
  std::byte* dense = nullptr;
  std::shared_ptr<std::string> value_bytes{};
  /// Not empty if it is tied to the entry of this name, or has the same memory.
  std::string same_as{};
  /// An earlier item of this rank has the same memory.
  bool is_repeat = false;
  /// For a counter: the parameters under whose names it is stored, if other optimizers have another value for it.
  std::vector<std::string> parameters{};
  /// For a parameter's count: the names of its state.
  std::vector<std::string> state{};
  /// For a counter: the name that it is loaded from in state of version 1.
  std::string older_name{};

  [[nodiscard]] const Counter* counter() const { return tensor != nullptr ? tensor->counter.get() : nullptr; }
  [[nodiscard]] bool on_cuda() const { return tensor != nullptr && tensor->view.memory.on_cuda; }

  /// Says which part of its whole tensor it is.
  void place(const Box& box) {
    coverage = Coverage::of(box);
    block = Block(box, shape);
  }

  /// Where these elements are as the checkpoint has them, or null if they must be copied for that.
  [[nodiscard]] std::byte* in_place(ElementRange range) const {
    return dense != nullptr && type == stored_type ? dense + range.first * type->bytes() : nullptr;
  }

  /// Copies elements to or from `buffer`, which has them in their own type.
  void copy(Direction direction, ElementRange range, std::byte* buffer) const {
    const std::int64_t bytes = range.count * type->bytes();
    const auto copy_dense = [&](std::byte* elements, auto with, CudaStream stream) {
      direction == Direction::pack ? with(buffer, elements, bytes, stream) : with(elements, buffer, bytes, stream);
    };
    if (bytes == 0) return;
    if (dense != nullptr) return copy_dense(dense + range.first * type->bytes(), Local<Cpu>::copy_with_host, nullptr);
    const Memory& memory = tensor->view.memory;
    if (!tensor->view.strided)
      return copy_dense(static_cast<std::byte*>(memory.data) + range.first * type->bytes(), tensor->copy_with_host,
                        memory.stream);
    const Storage packed = on_cuda() ? tensor->kernels.device->allocate(bytes, memory.stream) : Storage();
    auto* on_device = static_cast<std::byte*>(packed.get());
    if (on_cuda() && direction == Direction::unpack) copy_dense(on_device, tensor->copy_with_host, memory.stream);
    tensor->kernels.transfer_source(
        {direction, memory.data, tensor->view.local.merged(), range.first, range.count, on_cuda() ? on_device : buffer},
        memory.stream);
    if (on_cuda() && direction == Direction::pack) copy_dense(on_device, tensor->copy_with_host, memory.stream);
  }

  /// Writes elements to `to` as the checkpoint has them.
  void read(ElementRange range, std::byte* to, GrowingBuffer& spare) const {
    if (type == stored_type) return copy(Direction::pack, range, to);
    std::byte* own =
        dense != nullptr ? dense + range.first * type->bytes() : spare.with_room_for(range.count * type->bytes());
    if (dense == nullptr) copy(Direction::pack, range, own);
    convert_elements(*type, own, *stored_type, to, range.count);
  }
};

/// Pinned memory if any item is on a GPU.
inline GrowingBuffer::Allocate allocator_for(const std::vector<Item>& items) {
  for (const Item& item : items) {
    if (item.on_cuda()) return item.tensor->allocate_on_host;
  }
  return Local<Cpu>::allocate;
}

}  // namespace shardwise::detail
