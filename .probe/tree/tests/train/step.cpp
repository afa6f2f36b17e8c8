// These laws on the host.
#include "../math/host_rig.hpp"
// After the rig.
#include "step_laws.hpp"
