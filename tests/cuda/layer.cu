// These laws on CUDA.
#include "rig.cuh"
// After the rig.
#include "../math/layer_laws.hpp"
