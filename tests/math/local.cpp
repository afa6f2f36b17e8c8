// These laws on the host.
#include "host_rig.hpp"
// After the rig.
#include "function_laws.hpp"
#include "integer_laws.hpp"
#include "local_laws.hpp"
