// The one kernel source, included once for each instruction set after that set's conversions.

// clang-format off: each part uses those above it
#include "elements.inl"
#include "../powers.inl"
#include "../copy_hash.inl"
#include "read.inl"
#include "write.inl"
#include "../functions.inl"
#include "../evaluate.inl"
#include "formulas.inl"
#include "../update.inl"
#include "training.inl"
// clang-format on

template <class T>
inline constexpr BlockKernels block_kernels{
    sum_of<T, true>, sum_of<T, false>, squares_and_sketch<T>, squares_and_hash<T>, peak<T>, widen<T>, whole_powers,
    relative_powers, add_exactly,      scale_in_float<T>,     scale_in_double<T>,  clamp<T>};
