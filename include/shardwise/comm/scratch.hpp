// Lets each subsystem keep an object of its own type in a mesh, without the mesh knowing that type.
#pragma once

#include "../core/array.hpp"

namespace shardwise::detail {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    for (int i = slots_.size() - 1; i >= 0; --i) slots_[i].destroy(slots_[i].object);
  }

  /// The one `T`, which the first call makes.
  template <class T>
  T& get() {
    for (const Slot& slot : slots_) {
      if (slot.type == &type_tag<T>) return *static_cast<T*>(slot.object);
    }
    slots_.reserve(slots_.size() + 1);
    T* made = new T;
    slots_.push_back({&type_tag<T>, made, [](void* object) { delete static_cast<T*>(object); }});
    return *made;
  }

 private:
  /// Only its address is used. It is not const, so that no linker merges two of them.
  template <class T>
  static inline char type_tag = 0;

  struct Slot {
    const char* type;
    void* object;
    void (*destroy)(void*);
  };

  Array<Slot> slots_;
};

}  // namespace shardwise::detail
