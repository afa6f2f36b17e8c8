// The norm, clip, step and tensor math on one GPU, beside bare kernels that only move the same bytes.
// Each row is wall time up to the end of the GPU's work, except those of host time.
#include <chrono>
#include <shardwise/cuda.cuh>
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

const auto& one_gpu() {
  static const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  return mesh;
}
using GpuMesh = std::remove_cvref_t<decltype(one_gpu())>;

template <class T, std::size_t Dims = 1>
using GpuTensor = sw::TensorOn<GpuMesh, T, Dims, sw::Cuda>;

/// A graph cannot be captured on the default stream.
cudaStream_t stream() {
  static cudaStream_t made = sw::detail::make_stream().release();
  return made;
}

void synchronise() { SHARDWISE_CUDA(cudaStreamSynchronize, stream()); }

template <class T, std::size_t Dims>
GpuTensor<T, Dims> gpu_noise(const sw::Shape<Dims>& shape) {
  auto tensor = sw::cuda_zeros<T>(one_gpu(), shape, stream());
  sw::fill_normal(tensor, 1, 0, 0.01);
  return tensor;
}

constexpr int block_threads = 256;

/// Each thread has at least four loads in flight.
template <int Loaded>
constexpr int packets_for_each_thread = (Loaded + 3) / Loaded;

/// `data` holds arrays of `count` packets: first those that are read, then those that are read and written, and then
/// those that are only written.
template <int Read, int Updated, int Written>
__global__ void __launch_bounds__(block_threads) bare_kernel(uint4* data, std::size_t count) {
  constexpr int loaded = Read + Updated;
  constexpr int batch = packets_for_each_thread<loaded>;
  const std::size_t first = std::size_t{blockIdx.x} * block_threads * batch + threadIdx.x;
  uint4 mixed{};
#pragma unroll
  for (int i = 0; i < batch * loaded; ++i) {
    const std::size_t at = first + i / loaded * block_threads;
    const uint4 packet = at < count ? data[i % loaded * count + at] : uint4{};
    mixed = {mixed.x + packet.x, mixed.y + packet.y, mixed.z + packet.z, mixed.w + packet.w};
  }
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    const std::size_t at = first + i * block_threads;
#pragma unroll
    for (int array = Read; array < loaded + Written; ++array) {
      if (at < count) data[array * count + at] = mixed;
    }
  }
  // This all but never happens, and it keeps the compiler from dropping the loads.
  if (Updated + Written == 0 && (mixed.x ^ mixed.y ^ mixed.z ^ mixed.w) == 0x12345678) *data = mixed;
}

/// The hardware's limit. A tensor that is twice as wide as another counts as two arrays.
class BareArrays {
 public:
  BareArrays(std::int64_t array_bytes, int arrays)
      : packets_((array_bytes + 15) / 16), memory_(gpu_noise<float>(sw::shape(4 * packets_ * arrays))) {}

  template <int Read, int Updated = 0, int Written = 0>
  void move() {
    constexpr int tile = block_threads * packets_for_each_thread<Read + Updated>;
    const auto blocks = static_cast<unsigned>((packets_ + tile - 1) / tile);
    void* data = memory_.data();
    void* arguments[] = {static_cast<void*>(&data), &packets_};
    SHARDWISE_CUDA(cudaLaunchKernel, reinterpret_cast<const void*>(bare_kernel<Read, Updated, Written>), dim3(blocks),
                   dim3(block_threads), arguments, 0, stream());
  }

 private:
  std::int64_t packets_;
  GpuTensor<float> memory_;
};

/// Rows that share their inputs and the start of their names.
template <class Inputs>
class Rows {
 public:
  Rows(std::string prefix, std::shared_ptr<Inputs> inputs) : prefix_(std::move(prefix)), inputs_(std::move(inputs)) {}

  template <class Ours, class Limit>
  void add(const std::string& row, Ours ours, Limit limit) {
    timings.push_back({prefix_ + row + "/ours", to_the_end(ours)});
    timings.push_back({prefix_ + row + "/limit", to_the_end(limit)});
  }

  /// The call starts on an idle GPU, and the clock stops when it returns.
  template <class Ours>
  void add_host_time(const std::string& row, Ours ours) {
    const auto seconds = [call = timed(inputs_, ours)] {
      std::chrono::duration<double> total{};
      constexpr int calls = 8;
      for (int i = 0; i < calls; ++i) {
        const auto start = std::chrono::steady_clock::now();
        call();
        total += std::chrono::steady_clock::now() - start;
        synchronise();
      }
      return total.count() / calls;
    };
    timings.push_back({.name = prefix_ + "host time of " + row + "/ours", .call = {}, .figure = seconds});
  }

  std::vector<Timing> timings;

 private:
  template <class Call>
  [[nodiscard]] std::function<void()> to_the_end(Call call) const {
    return [enqueue = timed(inputs_, call)] {
      enqueue();
      synchronise();
    };
  }

  std::string prefix_;
  std::shared_ptr<Inputs> inputs_;
};

/// A model's tensors, which lie one after another in one buffer.
template <class T>
class TensorList {
 public:
  explicit TensorList(const std::string& model) : starts_(starts_of(model)) {}

  [[nodiscard]] std::size_t size() const { return starts_.size() - 1; }
  [[nodiscard]] std::int64_t bytes() const { return starts_.back() * std::int64_t{sizeof(T)}; }
  void refill() { sw::fill_normal(flat_, 1, 0, 0.01); }
  auto operator[](std::size_t i) {
    return sw::cuda_span(flat_.data() + starts_[i], starts_[i + 1] - starts_[i], stream());
  }

 private:
  static std::vector<std::int64_t> starts_of(const std::string& model) {
    std::vector<std::int64_t> starts{0};
    for (const std::int64_t size : model_sizes(model)) starts.push_back(starts.back() + size);
    return starts;
  }

  std::vector<std::int64_t> starts_;
  GpuTensor<T> flat_ = gpu_noise<T>(sw::shape(starts_.back()));
};

template <class T>
std::string with_type(const std::string& name) {
  return name + " " + sw::name_of(sw::dtype_of<T>);
}

template <class T>
struct ClipInputs {
  TensorList<T> grads;
  BareArrays bare{grads.bytes(), 1};
  sw::GradSet<GpuMesh> set{one_gpu()};
  sw::DeviceClipResult out;
  double max_norm = 1e30;

  explicit ClipInputs(const std::string& model) : grads(model) {
    for (std::size_t i = 0; i < grads.size(); ++i) set.add("gradient", grads[i]);
  }
};

template <class T>
std::vector<Timing> clips(const std::string& model) {
  using In = ClipInputs<T>;
  Rows rows(with_type<T>("gpu/" + model) + " (GradSet) ", std::make_shared<In>(model));
  const auto read = [](In& in) { in.bare.template move<1>(); };
  const auto update = [](In& in) { in.bare.template move<0, 1>(); };
  const auto scaling_clip = [](In& in) {
    const auto result = sw::clip_grad_norm(one_gpu(), in.max_norm, in.set);
    in.max_norm = result.norm * result.scale * 0.9999;
  };
  rows.add("norm", [](In& in) { return sw::grad_norm(one_gpu(), in.set); }, read);
  rows.add("idle clip", [](In& in) { return sw::clip_grad_norm(one_gpu(), 1e30, in.set); }, read);
  rows.add("scaling clip", scaling_clip, [=](In& in) {
    read(in);
    update(in);
  });
  rows.add("scale", [](In& in) { sw::scale_grads(0.9999, in.set); }, update);
  rows.add_host_time("an asynchronous clip", [](In& in) { sw::clip_grad_norm_async(one_gpu(), in.out, 1e30, in.set); });
  return rows.timings;
}

/// Where the two types differ, the weights are a master that has a copy of the gradients' type.
template <class Weight, class Grad>
class StepInputs {
 public:
  static constexpr bool has_master = !std::is_same_v<Weight, Grad>;

  explicit StepInputs(const std::string& model) : weights_(model), grads_(model), copies_(model) {
    for (std::size_t i = 0; i < grads_.size(); ++i) {
      if constexpr (has_master) {
        optimizer_.add(std::to_string(i), weights_[i], grads_[i], copies_[i]);
      } else {
        optimizer_.add(std::to_string(i), weights_[i], grads_[i]);
      }
    }
  }
  StepInputs(const StepInputs&) = delete;
  StepInputs& operator=(const StepInputs&) = delete;

  ~StepInputs() {
    if (graph_ != nullptr) cudaGraphExecDestroy(graph_);
  }

  void step() { optimizer_.step({.max_norm = 1}); }
  void step_async() { optimizer_.step_async(out_, {.max_norm = 1}); }
  sw::StepResult result() { return out_.get(); }

  void replay() {
    if (graph_ == nullptr) capture();
    SHARDWISE_CUDA(cudaGraphLaunch, graph_, stream());
  }

  /// The norm's pass over the gradients, and then the update's.
  void bare_step() {
    bare_.move<1>();
    bare_.move<1, updated_arrays, copy_arrays>();
  }

 private:
  /// The weights, and two moments of the same type.
  static constexpr int updated_arrays = 3 * sizeof(Weight) / sizeof(Grad);
  static constexpr int copy_arrays = has_master ? 1 : 0;

  void capture() {
    cudaGraph_t captured = nullptr;
    SHARDWISE_CUDA(cudaStreamBeginCapture, stream(), cudaStreamCaptureModeGlobal);
    step_async();
    SHARDWISE_CUDA(cudaStreamEndCapture, stream(), &captured);
    SHARDWISE_CUDA(cudaGraphInstantiate, &graph_, captured, 0);
    SHARDWISE_CUDA(cudaGraphDestroy, captured);
  }

  TensorList<Weight> weights_;
  TensorList<Grad> grads_;
  TensorList<Grad> copies_;
  BareArrays bare_{grads_.bytes(), 1 + updated_arrays + copy_arrays};
  sw::DeviceStepResult out_;
  sw::AdamW<GpuMesh> optimizer_{one_gpu()};
  cudaGraphExec_t graph_ = nullptr;
};

/// Once an optimizer has stepped asynchronously its blocking step does more, so each way has its own optimizer.
template <class Weight, class Grad>
std::vector<Timing> steps(const std::string& model) {
  using In = StepInputs<Weight, Grad>;
  const std::string prefix = with_type<Grad>("gpu step/" + model) + (In::has_master ? " with a master: " : ": ");
  const auto limit = [](In& in) { in.bare_step(); };
  Rows blocking(prefix, std::make_shared<In>(model));
  blocking.add("step", [](In& in) { in.step(); }, limit);
  Rows rows(prefix, std::make_shared<In>(model));
  rows.timings = blocking.timings;
  const auto step_and_get = [](In& in) {
    in.step_async();
    return in.result();
  };
  rows.add("step_async and get", step_and_get, limit);
  rows.add("replayed graph", [](In& in) { in.replay(); }, limit);
  rows.add_host_time("an asynchronous step", [](In& in) { in.step_async(); });
  return rows.timings;
}

/// One rank has nobody to send to, so this times the kernels: the sum, with the norm in it, and the update.
template <class T>
class ParallelInputs {
 public:
  ParallelInputs(const std::string& model, bool offload)
      : weights_(model), grads_(model), parallel_(optimizer_, {}, {.offload = offload}) {
    for (std::size_t i = 0; i < grads_.size(); ++i) parallel_.add(std::to_string(i), weights_[i], grads_[i]);
  }

  void refill() {
    grads_.refill();
    synchronise();
  }

  void step() { parallel_.step({.max_norm = 1}); }
  void step_async() { parallel_.step_async(out_, {.max_norm = 1}); }

  void bare_step() {
    bare_.move<0, 1, wide>();
    bare_.move<wide, 3 * wide + (wide - 1)>();
  }

 private:
  /// How many arrays an f32 tensor counts as.
  static constexpr int wide = 4 / sizeof(T);

  TensorList<T> weights_;
  TensorList<T> grads_;
  BareArrays bare_{grads_.bytes(), 5 * wide};
  sw::DeviceStepResult out_;
  sw::AdamW<GpuMesh> optimizer_{one_gpu()};
  sw::DataParallel<GpuMesh, sw::AdamWOptions, sw::Partial<dp>> parallel_;
};

template <class T>
std::vector<Timing> parallel_steps(const std::string& model) {
  using In = ParallelInputs<T>;
  const std::string prefix = with_type<T>("gpu step/" + model) + (sizeof(T) == 2 ? " with a master: " : ": ");
  std::vector<Timing> timings;
  const auto add = [&](const char* row, bool offload, void (In::*step)()) {
    const auto inputs = std::make_shared<In>(model, offload);
    Rows rows(prefix, inputs);
    rows.add(row, [step](In& in) { (in.*step)(); }, [](In& in) { in.bare_step(); });
    rows.timings[0].prepare = [inputs] { inputs->refill(); };
    timings.insert(timings.end(), rows.timings.begin(), rows.timings.end() - (offload ? 1 : 0));
  };
  add("data-parallel step", false, &In::step);
  add("data-parallel step_async", false, &In::step_async);
  add("offloaded data-parallel step", true, &In::step);
  return timings;
}

template <class T>
struct MathInputs {
  GpuTensor<T, 2> a;
  GpuTensor<T, 2> b;
  BareArrays bare{static_cast<std::int64_t>(a.local_size() * sizeof(T)), 2};
  /// A cast moves three arrays of 16-bit elements, in either direction.
  BareArrays bare_cast{2 * static_cast<std::int64_t>(a.local_size()), 3};

  explicit MathInputs(const sw::Shape<2>& shape) : a(gpu_noise<T>(shape)), b(gpu_noise<T>(shape)) {}
};

template <class T, class Other>
std::vector<Timing> math(const std::string& name, const sw::Shape<2>& shape) {
  using In = MathInputs<T>;
  Rows rows(with_type<T>(name) + ": ", std::make_shared<In>(shape));
  const auto read = [](In& in) { in.bare.template move<1>(); };
  rows.add("a += b", [](In& in) { in.a += in.b; }, [](In& in) { in.bare.template move<1, 1>(); });
  rows.add("gelu", [](In& in) { return sw::eval(sw::gelu(in.b)); }, [](In& in) { in.bare.template move<1, 0, 1>(); });
  rows.add(
      with_type<Other>("to"), [](In& in) { return sw::cast<Other>(in.b); },
      [](In& in) { in.bare_cast.template move<sizeof(T) / 2, 0, sizeof(Other) / 2>(); });
  rows.add("sum", [](In& in) { return sw::sum(one_gpu(), in.b); }, read);
  rows.add("max", [](In& in) { return sw::max(one_gpu(), in.b); }, read);
  rows.add("sum along columns", [](In& in) { return sw::sum<0>(in.b); }, read);
  rows.add("sum along rows", [](In& in) { return sw::sum<1>(in.b); }, read);
  return rows.timings;
}

[[maybe_unused]] const bool registered = [] {
  for (const std::string model : {"gpt2", "small", "4GB"}) {
    add_group("gpu/" + model + " f32", [model] { return clips<float>(model); });
    add_group("gpu/" + model + " bf16", [model] { return clips<sw::bf16>(model); });
  }
  for (const std::string model : {"gpt2", "small"}) {
    add_group("gpu step/" + model + " f32", [model] { return steps<float, float>(model); });
    add_group("gpu step/" + model + " bf16", [model] { return steps<sw::bf16, sw::bf16>(model); });
    add_group("gpu step/" + model + " bf16 with a master", [model] { return steps<float, sw::bf16>(model); });
    add_group("gpu step/" + model + " f32 data-parallel", [model] { return parallel_steps<float>(model); });
    add_group("gpu step/" + model + " bf16 data-parallel", [model] { return parallel_steps<sw::bf16>(model); });
  }
  for (const auto& [rows, columns] : {std::pair{4096, 4096}, {16384, 16384}, {64, 64}, {10007, 1001}}) {
    const std::string name = "gpu math/" + std::to_string(rows) + " x " + std::to_string(columns);
    const auto shape = sw::shape(rows, columns);
    add_group(name + " f32", [=] { return math<float, sw::bf16>(name, shape); });
    add_group(name + " bf16", [=] { return math<sw::bf16, float>(name, shape); });
  }
  return true;
}();

}  // namespace
