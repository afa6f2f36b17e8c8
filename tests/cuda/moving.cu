// These laws on CUDA.
#include "rig.cuh"
// After the rig.
#include "../math/moving_laws.hpp"
