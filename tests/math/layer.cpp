// These laws on the host.
#include "host_rig.hpp"
// After the rig.
#include "layer_laws.hpp"
