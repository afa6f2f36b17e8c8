// Registers the kernels of a program that nvcc built, and launches them on the PTX interpreter.
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "ptx/program.hpp"
#include "runtime.hpp"

namespace emulator {
namespace {

constexpr std::size_t most_shared_bytes = std::size_t{48} * 1024;

struct Binary {
  const char* data = nullptr;
  std::unique_ptr<ptx::Module> module{};
  std::map<int, std::vector<std::byte>> globals{};  // for each GPU
};

struct Kernel {
  Binary* binary = nullptr;
  const char* symbol = nullptr;
  std::string name{};
  std::unique_ptr<ptx::Program> program{};
};

using Kernels = std::map<const void*, Kernel>;

struct Shuffler {
  const char* seed = std::getenv("SHARDWISE_EMULATOR_SEED");
  std::mt19937_64 random{seed != nullptr ? std::strtoull(seed, nullptr, 10) : 1};
};

thread_local std::vector<cudaLaunchConfig_t> configurations;

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(static_cast<void*>(&value), at, sizeof value);
  return value;
}

/// A fat binary is a header and a list of entries. Each entry has a kind, and the sizes of its header and payload.
std::string_view find_ptx(const char* binary) {
  constexpr std::uint16_t ptx_kind = 1;
  const char* entry = binary + read<std::uint16_t>(binary + 6);
  for (const char* end = entry + read<std::uint64_t>(binary + 8); entry < end;) {
    const std::string_view payload(entry + read<std::uint32_t>(entry + 4), read<std::uint64_t>(entry + 8));
    const std::string_view text = payload.substr(0, payload.find('\0'));
    if (read<std::uint16_t>(entry) == ptx_kind && text.find("\n.address_size 64\n") != std::string_view::npos)
      return text;
    entry = payload.data() + payload.size();
  }
  throw ptx::Fault("the program holds no plain PTX; build it for a virtual architecture, with --no-compress");
}

std::string demangle(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

/// Decodes the kernel on its first use. Returns null if that fails.
Kernel* find_kernel(const void* function) {
  const auto found = lasting<Kernels>().find(function);
  if (found == lasting<Kernels>().end()) return nullptr;
  Kernel& kernel = found->second;
  if (kernel.program) return &kernel;
  kernel.name = demangle(kernel.symbol);
  try {
    Binary& binary = *kernel.binary;
    if (!binary.module) binary.module = std::make_unique<ptx::Module>(find_ptx(binary.data));
    kernel.program = std::make_unique<ptx::Program>(ptx::load(*binary.module, kernel.symbol));
    return &kernel;
  } catch (const ptx::Fault& fault) {
    report_fault(current_gpu(), cudaErrorInvalidPtx, fault.what() + ("\n  in " + kernel.name));
    return nullptr;
  }
}

std::byte* globals_on(int gpu, Binary& binary) {
  const ptx::Module& module = *binary.module;
  const auto [entry, is_new] = binary.globals.try_emplace(gpu, module.initial_globals.size() + 256);
  std::byte* base = entry->second.data() + -reinterpret_cast<std::uintptr_t>(entry->second.data()) % 256;
  if (!is_new) return base;
  std::ranges::copy(module.initial_globals, base);
  for (const std::size_t at : module.pointers) {
    const std::byte* address = base + read<std::uint64_t>(reinterpret_cast<const char*>(base + at));
    std::memcpy(base + at, static_cast<const void*>(&address), sizeof address);
  }
  for (const auto& [name, global] : module.globals)
    add_allocation({base + global.offset, global.bytes, cudaMemoryTypeDevice, gpu});
  return base;
}

ptx::AddressRange allocation_for_kernel(int gpu, std::uint64_t address, std::size_t bytes) {
  const auto* pointer = reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
  if (const auto problem = access_problem(gpu, pointer, bytes)) throw ptx::Fault(*problem);
  const Allocation& allocation = *find_allocation(pointer);
  return {reinterpret_cast<std::uintptr_t>(allocation.begin), allocation.bytes};
}

void run(const Kernel& kernel, const ptx::Launch& launch, int gpu) {
  try {
    gpu_at(gpu).kernel_counts[kernel.name] += ptx::execute(*kernel.program, launch, lasting<Shuffler>().random);
  } catch (const ptx::Fault& fault) {
    report_fault(gpu, cudaErrorLaunchFailure, fault.what() + ("\n  of " + kernel.name));
  }
}

bool fits(const ptx::Program& program, const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const std::uint64_t threads = std::uint64_t{block.x} * block.y * block.z;
  return std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= 65535 &&
         threads > 0 && threads <= program.max_threads && block.z <= 64 &&
         program.shared_bytes + config.dynamicSmemBytes <= most_shared_bytes;
}

}  // namespace

KernelCounts& KernelCounts::operator+=(const KernelCounts& other) {
  using Self = KernelCounts;
  for (const auto field :
       {&Self::launches, &Self::blocks, &Self::instructions, &Self::fp64_operations, &Self::inexact_instructions,
        &Self::global_loads, &Self::loaded_bytes, &Self::global_stores, &Self::stored_bytes})
    this->*field += other.*field;
  return *this;
}

std::map<std::string, KernelCounts> kernel_counts() {
  const std::lock_guard lock(mutex());
  return gpu_at(current_gpu()).kernel_counts;
}

KernelCounts kernel_total(const std::string& part) {
  KernelCounts total;
  for (const auto& [name, counts] : kernel_counts()) {
    if (name.find(part) != std::string::npos) total += counts;
  }
  return total;
}

void reset_kernel_counts() {
  const std::lock_guard lock(mutex());
  gpu_at(current_gpu()).kernel_counts.clear();
}

void set_seed(std::uint64_t seed) {
  const std::lock_guard lock(mutex());
  lasting<Shuffler>().random.seed(seed);
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return call([&] {
    const Kernel* kernel = find_kernel(function);
    Stream& stream = resolve(config->stream);
    const int gpu = stream.gpu;
    if (kernel == nullptr) return cudaErrorInvalidDeviceFunction;
    if (config->numAttrs != 0) return cudaErrorNotSupported;
    if (gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
    const ptx::Program& program = *kernel->program;
    if (!fits(program, *config)) return cudaErrorInvalidConfiguration;
    const auto launch = std::make_shared<ptx::Launch>();
    launch->grid = {config->gridDim.x, config->gridDim.y, config->gridDim.z};
    launch->block = {config->blockDim.x, config->blockDim.y, config->blockDim.z};
    launch->dynamic_shared_bytes = config->dynamicSmemBytes;
    launch->globals = globals_on(gpu, *kernel->binary);
    launch->find_allocation = std::bind_front(allocation_for_kernel, gpu);
    launch->parameters.resize(program.parameter_bytes);
    for (const std::size_t index : program.functions[0].parameters)
      std::memcpy(&launch->parameters[program.variables[index].offset], *arguments++, program.variables[index].bytes);
    ++counts().launches;
    return enqueue(stream, [=] {
      run(*kernel, *launch, gpu);
      return true;
    });
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, std::size_t shared_bytes,
                             cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, function, arguments);
}

// PTX does not say how many registers a kernel needs, so they set no limit here.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function, int threads,
                                                                   std::size_t shared_bytes, unsigned /*flags*/) {
  return call([&] {
    constexpr std::size_t reserved_for_each_block = 1024;
    const Kernel* kernel = find_kernel(function);
    if (kernel == nullptr) return cudaErrorInvalidDeviceFunction;
    if (threads <= 0) return cudaErrorInvalidValue;
    const std::size_t needed = kernel->program->shared_bytes + shared_bytes + reserved_for_each_block;
    *blocks = std::min({limits().blocks_per_multiprocessor, limits().threads_per_multiprocessor / threads,
                        static_cast<int>(limits().shared_bytes_per_multiprocessor / needed)});
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int threads,
                                                          std::size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared_bytes, 0);
}

// The code that nvcc generates calls these.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

void* __cudaRegisterFatBinary(const char* wrapper) {
  const std::lock_guard lock(mutex());
  return &lasting<std::list<Binary>>().emplace_back(Binary{read<const char*>(wrapper + 8)});
}

void __cudaRegisterFunction(void* binary, const void* function, char* /*device_function*/, const char* symbol,
                            int /*thread_limit*/, uint3* /*thread*/, uint3* /*block*/, dim3* /*block_size*/,
                            dim3* /*grid_size*/, int* /*warp_size*/) {
  const std::lock_guard lock(mutex());
  lasting<Kernels>().emplace(function, Kernel{static_cast<Binary*>(binary), symbol});
}

void __cudaRegisterVar(void* /*binary*/, char* /*host_variable*/, char* /*device_address*/, const char* /*symbol*/,
                       int /*external*/, std::size_t /*bytes*/, int /*constant*/, int /*global*/) {}
void __cudaRegisterFatBinaryEnd(void* /*binary*/) {}
void __cudaUnregisterFatBinary(void* /*binary*/) {}
char __cudaInitModule(void* /*binary*/) { return 1; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream, nullptr, 0});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes, cudaStream_t* stream) {
  const cudaLaunchConfig_t config = configurations.back();
  configurations.pop_back();
  *grid = config.gridDim;
  *block = config.blockDim;
  *shared_bytes = config.dynamicSmemBytes;
  *stream = config.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, std::size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
