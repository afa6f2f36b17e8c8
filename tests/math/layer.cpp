// These laws on the host.
#include <shardwise/cblas.hpp>

#include "host_rig.hpp"

// Not in the rig, so that the other laws can be built for a processor whose BLAS is not installed.
static sw::Cblas blas_of(const Rig& /*rig*/) { return {}; }

#include "layer_laws.hpp"
#include "model_laws.hpp"
#include "uneven_laws.hpp"
