// The interpreter catches broken kernels, passes the same kernels unbroken, and counts what they do.
#include <algorithm>
#include <numeric>

#include "support.hpp"

namespace {

enum class Flaw : std::uint8_t { none, first, second, third };

__global__ void reverse(int* values, Flaw missing_barrier) {
  __shared__ int staged[64];
  staged[threadIdx.x] = values[threadIdx.x];
  if (missing_barrier != Flaw::first) __syncthreads();
  values[threadIdx.x] = staged[63 - threadIdx.x];
  if (missing_barrier != Flaw::second) __syncthreads();
  static_cast<volatile int*>(staged)[threadIdx.x] = 0;
}

__global__ void swap_lanes(int* out, unsigned distance, bool synchronise) {
  __shared__ int staged[64];
  staged[threadIdx.x] = static_cast<int>(threadIdx.x);
  if (synchronise) __syncwarp();
  out[threadIdx.x] = staged[threadIdx.x ^ distance];
}

__global__ void write_one_slot(int* out, bool atomically) {
  __shared__ int slot;
  if (threadIdx.x == 0) slot = 0;
  __syncthreads();
  if (atomically) atomicAdd(&slot, 1);
  if (!atomically) slot = static_cast<int>(threadIdx.x);
  __syncthreads();
  *out = slot;
}

__global__ void fill(char* bytes, unsigned last) {
  if (threadIdx.x <= last) bytes[threadIdx.x] = 1;
}

struct Table {
  int values[2000];
};

__device__ int primes[4] = {2, 3, 5, 7};

__global__ void index_everything(const __grid_constant__ Table table, int* out, int4 at) {
  __shared__ int shared[8];
  int local[8];
  for (int i = 0; i < 8; ++i) shared[i] = local[i] = table.values[i];
  *out = shared[at.x] + local[at.y] + table.values[at.z] + primes[at.w];
}

__global__ void read_unwritten(int* out, int written) {
  __shared__ int shared[2];
  int local[8];
  shared[written] = local[written] = 0;
  out[0] = static_cast<volatile int*>(shared)[1];
  out[1] = local[written + out[2] + 2];
}

__global__ void double_four(const float* in, double* out) {
  const float4 four = reinterpret_cast<const float4*>(in)[threadIdx.x];
  out[threadIdx.x] = 2.5 * (four.x + four.y + four.z + four.w);
}

__global__ void meet(unsigned arriving, bool others_wait_elsewhere) {
  if (threadIdx.x < arriving) {
    __syncthreads();
  } else if (others_wait_elsewhere) {
    __syncthreads_or(1);
  }
}

__global__ void shuffle(int* out, unsigned mask, unsigned arriving) {
  if (threadIdx.x < arriving) out[threadIdx.x] = __shfl_xor_sync(mask, static_cast<int>(threadIdx.x), 1);
  __syncthreads();
}

__global__ void stop(int* out, Flaw flaw) {
  if (flaw == Flaw::first) asm volatile("pmevent 1;");
  if (flaw == Flaw::second) asm volatile("prmt.b32.f4e %0, %0, %0, 1;" : "+r"(*out));
  if (flaw == Flaw::third) __trap();
}

__global__ void take_tickets(unsigned* next, unsigned* tickets) {
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(next, 1);
}

__global__ void spin(int rounds, unsigned* out) {
  unsigned x = threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < rounds; ++i) asm volatile("add.u32 %0, %0, 1;\n add.u32 %0, %0, 2;" : "+r"(x));
  *out = x;
}

}  // namespace

TEST_CASE("a deleted barrier is a race") {
  std::vector<int> values(64);
  std::iota(values.begin(), values.end(), 0);
  const Buffer<int> buffer(values);
  reverse<<<1, 64>>>(buffer.data(), Flaw::none);
  std::reverse(values.begin(), values.end());
  CHECK(buffer.read() == values);
  for (const Flaw flaw : {Flaw::first, Flaw::second})
    check_fault([&] { reverse<<<1, 64>>>(buffer.data(), flaw); }, {"race", "reverse(", ".shared", "block 0, thread"});
  write_one_slot<<<1, 64>>>(buffer.data(), true);
  CHECK(buffer.read()[0] == 64);
  check_fault([&] { write_one_slot<<<1, 64>>>(buffer.data(), false); }, {"this write from the write"});
}

TEST_CASE("a warp barrier orders only its own warp") {
  const Buffer<int> out(64);
  swap_lanes<<<1, 64>>>(out.data(), 1, true);
  CHECK(out.read()[40] == 41);
  check_fault([&] { swap_lanes<<<1, 64>>>(out.data(), 1, false); }, {"race"});
  check_fault([&] { swap_lanes<<<1, 64>>>(out.data(), 32, true); }, {"race"});
}

TEST_CASE("an off-by-one is caught in every state space") {
  const Buffer<char> bytes(37);
  fill<<<1, 64>>>(bytes.data(), 36);
  CHECK(bytes.read() == std::vector<char>(37, 1));
  check_fault([&] { fill<<<1, 64>>>(bytes.data(), 37); }, {"offset 37 of an allocation of 37 bytes", "thread 37"});
  Table table{};
  std::iota(std::begin(table.values), std::end(table.values), 0);
  const Buffer<int> out(1);
  index_everything<<<1, 1>>>(table, out.data(), {7, 7, 1999, 3});
  CHECK(out.read()[0] == 2020);
  for (const int4 at : std::vector<int4>{{8, 0, 0, 0}, {-1, 0, 0, 0}, {0, 8, 0, 0}, {0, 0, 2000, 0}, {0, 0, 0, 4}})
    check_fault([&] { index_everything<<<1, 1>>>(table, out.data(), at); }, {"out of bounds"});
}

TEST_CASE("a kernel cannot use freed or pageable memory, or that of another GPU") {
  char* freed = Buffer<char>(8).data();
  check_fault([&] { fill<<<1, 1>>>(freed, 0); }, {"freed"});
  char pageable = 0;
  check_fault([&] { fill<<<1, 1>>>(&pageable, 0); }, {"pageable"});
  ok(cudaSetDevice(1));
  const Buffer<char> other(8);
  ok(cudaSetDevice(0));
  check_fault([&] { fill<<<1, 1>>>(other.data(), 0); }, {"GPU 1"});
}

TEST_CASE("memory starts as garbage") {
  const Buffer<int> out(3);
  read_unwritten<<<1, 1>>>(out.data(), 0);
  CHECK(out.read() == std::vector{-1, -1, -1});
}

TEST_CASE("a vector load must be aligned to its whole size") {
  const Buffer<float> in(std::vector<float>(8, 1));
  const Buffer<double> out(1);
  double_four<<<1, 1>>>(in.data() + 4, out.data());
  CHECK(out.read()[0] == 10);
  check_fault([&] { double_four<<<1, 1>>>(in.data() + 2, out.data()); }, {"misaligned", "load of 16 bytes"});
}

TEST_CASE("all threads of a block must reach the same barrier") {
  meet<<<2, 64>>>(64, true);
  ok(cudaDeviceSynchronize());
  check_fault([] { meet<<<1, 64>>>(32, false); }, {"divergent barrier", "has ended"});
  check_fault([] { meet<<<1, 64>>>(32, true); }, {"divergent barrier", "waits at another"});
}

TEST_CASE("a warp mask must name the lanes that take part") {
  const Buffer<int> out(32);
  shuffle<<<1, 32>>>(out.data(), 0xffff, 16);
  CHECK(out.read()[14] == 15);
  check_fault([&] { shuffle<<<1, 32>>>(out.data(), ~0U, 16); }, {"deadlock", "shfl.sync"});
  check_fault([&] { shuffle<<<1, 32>>>(out.data(), 0xffff, 17); }, {"own lane", "thread 16"});
  check_fault([&] { shuffle<<<1, 3>>>(out.data(), ~0U, 3); }, {"lane 3"});
}

TEST_CASE("a kernel stops at an unknown instruction, an unknown modifier or a trap") {
  const Buffer<int> out(1);
  stop<<<1, 1>>>(out.data(), Flaw::none);
  ok(cudaDeviceSynchronize());
  check_fault([&] { stop<<<1, 1>>>(out.data(), Flaw::first); }, {"unknown instruction", "pmevent 1;", "stop("});
  check_fault([&] { stop<<<1, 1>>>(out.data(), Flaw::second); }, {"unknown modifier .f4e"});
  check_fault([&] { stop<<<1, 1>>>(out.data(), Flaw::third); }, {"trapped"});
}

TEST_CASE("the seed decides the order of blocks and threads") {
  const auto tickets = [](std::uint64_t seed, unsigned blocks, unsigned threads) {
    emulator::set_seed(seed);
    const Buffer<unsigned> next(std::vector{0U});
    const Buffer<unsigned> taken(32);
    take_tickets<<<blocks, threads>>>(next.data(), taken.data());
    return taken.read();
  };
  CHECK(tickets(1, 4, 8) == tickets(1, 4, 8));
  CHECK(tickets(1, 32, 1) != tickets(2, 32, 1));
  CHECK(tickets(1, 1, 32) != tickets(2, 1, 32));
}

TEST_CASE("the counts are those of the PTX") {
  const Buffer<float> in(std::vector<float>(128, 1));
  const Buffer<double> out(32);
  emulator::reset_kernel_counts();
  for (int i = 0; i < 2; ++i) double_four<<<3, 32>>>(in.data(), out.data());
  ok(cudaDeviceSynchronize());
  const emulator::KernelCounts counts = emulator::kernel_total("double_four(float const*, double*)");
  constexpr std::uint64_t threads = 192;
  CHECK(counts.launches == 2);
  CHECK(counts.blocks == 6);
  CHECK(counts.inexact_instructions == 0);
  CHECK(counts.global_loads == threads);
  CHECK(counts.loaded_bytes == 16 * threads);
  CHECK(counts.global_stores == threads);
  CHECK(counts.stored_bytes == 8 * threads);
  CHECK(counts.fp64_operations == 2 * threads);  // a conversion and a product
  const auto instructions = [&](int rounds) {
    emulator::reset_kernel_counts();
    spin<<<1, 32>>>(rounds, reinterpret_cast<unsigned*>(out.data()));
    ok(cudaDeviceSynchronize());
    return emulator::kernel_total().instructions;
  };
  // A round is the two additions, and the loop's own addition, comparison and branch.
  CHECK(instructions(1000010) - instructions(10) == 5 * 32 * 1000000);
}

TEST_CASE("occupancy follows the kernel's shared memory and the GPU's limits") {
  const auto blocks = [](const emulator::Limits& limits) {
    int count = 0;
    emulator::limits() = limits;
    ok(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, reverse, 128, 0));
    emulator::limits() = {};
    return count;
  };
  CHECK(blocks({}) == 16);
  CHECK(blocks({.blocks_per_multiprocessor = 5}) == 5);
  CHECK(blocks({.shared_bytes_per_multiprocessor = 4096}) == 3);
}
