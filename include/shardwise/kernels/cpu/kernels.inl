// The one kernel source, included once for each instruction set after that set's conversions.

// clang-format off: each part uses those above it
#include "elements.inl"
#include "integer_elements.inl"
#include "../arithmetic/powers.inl"
#include "../arithmetic/copy_hash.inl"
#include "read.inl"
#include "statistics.inl"
#include "write.inl"
#include "../arithmetic/functions.inl"
#include "../arithmetic/sine.inl"
#include "../arithmetic/pow.inl"
#include "../arithmetic/integers.inl"
#include "../arithmetic/evaluate.inl"
#include "formulas.inl"
#include "top_k.inl"
#include "../arithmetic/rule_values.inl"
#include "../arithmetic/update.inl"
#include "training.inl"
#include "messages.inl"
#include "rows.inl"
#include "normalize.inl"
// clang-format on

template <class T>
inline constexpr BlockKernels block_kernels{sum_of<T, true>,
                                            squares_of_strips<T>,
                                            sum_of<T, false>,
                                            squares_and_sketch<T>,
                                            squares_and_hash<T>,
                                            peak<T>,
                                            widen<T>,
                                            integer_powers,
                                            relative_powers,
                                            add_exactly,
                                            scale_in_float<T>,
                                            scale_strips<T>,
                                            scale_in_double<T>,
                                            clamp<T>};
