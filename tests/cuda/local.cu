// These laws on CUDA.
#include "rig.cuh"
// After the rig.
#include "../math/local_laws.hpp"
