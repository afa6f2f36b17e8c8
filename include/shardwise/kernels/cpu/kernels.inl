// The one kernel source, included once for each instruction set after that set's conversions.

#include "elements.inl"
// Each part uses those above it.
#include "../powers.inl"
#include "read.inl"
#include "write.inl"

template <class T>
inline constexpr BlockKernels block_kernels{
    sum_of<T, true>, sum_of<T, false>,  squares_and_sketch<T>, peak<T>, widen<T>, whole_powers, relative_powers,
    add_exactly,     scale_in_float<T>, scale_in_double<T>,    clamp<T>};
