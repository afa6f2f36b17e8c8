// Gives this thread IEEE arithmetic for a scope, whatever the trainer has set.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace shardwise::detail {

/// Rounds to nearest, keeps subnormals and traps nothing. Each thread has its own mode, so each needs one of these.
class IeeeMode {
 public:
#if defined(__x86_64__) || defined(__aarch64__)
  IeeeMode() : previous_(read()) {
    if (differs()) write(ieee);
  }

  ~IeeeMode() {
    if (differs()) write(previous_);
  }
#else
  IeeeMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }

  ~IeeeMode() { std::fesetenv(&previous_); }
#endif

  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = std::uint32_t;
  static constexpr Mode ieee = 0x1f80;
  static constexpr Mode status_flags = 0x3f;

  static Mode read() {
    Mode mode = 0;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
  [[nodiscard]] bool differs() const { return (previous_ & ~status_flags) != ieee; }
#elif defined(__aarch64__)
  using Mode = std::uint64_t;
  static constexpr Mode ieee = 0;

  static Mode read() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  [[nodiscard]] bool differs() const { return previous_ != ieee; }
#else
  using Mode = std::fenv_t;
#endif

  Mode previous_{};
};

}  // namespace shardwise::detail
