// These laws on the host.
#include "host_rig.hpp"
// After the rig.
#include "local_laws.hpp"
