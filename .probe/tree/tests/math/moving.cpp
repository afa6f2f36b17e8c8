// These laws on the host.
#include "host_rig.hpp"
// After the rig.
#include "moving_laws.hpp"
