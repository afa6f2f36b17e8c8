// Counts NVTX ranges, through the hook that NVTX's headers offer to a profiler in the same program.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include "control.hpp"

namespace {

int push_range(const char* /*name*/) {
  ++emulator::counts().ranges;
  return emulator::counts().open_ranges++;
}

int pop_range() { return --emulator::counts().open_ranges; }

int attach(NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count) == 0) return 0;
  // NVTX stores every function as this one type, and casts it back to call it.
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push_range);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop_range);
  return 1;
}

}  // namespace

// It replaces a weak, null definition in NVTX's headers.
extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;  // NOLINT(readability-identifier-naming)
}
