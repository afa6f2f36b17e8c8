// Everything that needs only the standard library.
#pragma once

#include "comm/mesh.hpp"
#include "comm/threads.hpp"
#include "core/tensor.hpp"
#include "core/view.hpp"
#include "ops/clip.hpp"
#include "ops/grad_set.hpp"
#include "ops/norm.hpp"
