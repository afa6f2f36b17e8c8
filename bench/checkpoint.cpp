// Saving and loading a model with its AdamW state, beside a bare write, a bare read and a bare copy.

#include <chrono>
#include <cstring>
#include <deque>
#include <fstream>
#include <shardwise/checkpoint.hpp>

#include "harness.hpp"

namespace {

namespace fs = std::filesystem;

const fs::path folder = "build/bench/checkpoints";

/// Matrices that are sharded along `Dim`, as bench/checkpoint_peers.py has them.
template <int Dim>
struct Model {
  std::deque<sw::TensorOn<BenchMesh, float, 2, sw::Cpu, sw::Shard<Dim, dp>>> tensors;
  sw::StateDict state;

  explicit Model(const std::vector<std::int64_t>& sizes) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const std::int64_t columns = sizes[i] % 768 == 0 ? 768 : 16;
      for (const char* suffix : {"", ".exp_avg", ".exp_avg_sq"}) {
        auto& tensor =
            tensors.emplace_back(sw::zeros<float, sw::Shard<Dim, dp>>(world(), sw::shape(sizes[i] / columns, columns)));
        std::ranges::copy(noise<float>(static_cast<std::int64_t>(tensor.local_size())), tensor.data());
        state.add("layer" + std::to_string(i) + suffix, tensor);
      }
    }
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const auto& tensor : tensors) total += tensor.local_size() * sizeof(float);
    return total;
  }

  /// Calls `move(elements, bytes, offset among all)` for each tensor, on all of this rank's cores if `in_parallel`.
  template <class Move>
  void for_each(bool in_parallel, const Move& move) {
    std::vector<std::int64_t> offsets{0};
    for (const auto& tensor : tensors)
      offsets.push_back(offsets.back() + static_cast<std::int64_t>(tensor.local_size() * sizeof(float)));
    const sw::detail::Cores cores = in_parallel ? state_of(world())->cores : sw::detail::Cores{.chosen = 1};
    sw::detail::run_tasks(cores, std::ssize(tensors), offsets.back(), [&](std::int64_t i, auto& /*buffers*/) {
      move(tensors[i].data(), offsets[i + 1] - offsets[i], offsets[i]);
    });
  }
};

fs::path bare_file() { return folder / ("bare" + std::to_string(world().rank())); }

void bare_write(Model<0>& model) {
  const sw::detail::File file(bare_file(), O_WRONLY | O_CREAT);
  model.for_each(false, [&](const float* data, std::int64_t bytes, std::int64_t at) { file.write(data, bytes, at); });
  file.flush();
  sw::barrier(world());
}

void bare_load(Model<0>& model) {
  const sw::detail::File file(bare_file(), O_RDONLY);
  model.for_each(true, [&](float* data, std::int64_t bytes, std::int64_t at) { file.read(data, bytes, at); });
  sw::barrier(world());
}

/// The disk has finished with the old files before the clock starts.
void empty_folder() {
  sw::barrier(world());
  if (world().rank() == 0) {
    fs::remove_all(folder);
    fs::create_directories(folder);
    sync();
  }
  sw::barrier(world());
}

double seconds_of(const std::function<void()>& call) {
  sw::barrier(world());
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<Timing> save_timings(const std::string& row, const std::vector<std::int64_t>& sizes) {
  const auto model = std::make_shared<Model<0>>(sizes);
  const auto save = timed(model, [](Model<0>& m) { sw::save(world(), m.state, folder / "ours"); });
  const auto on_empty_disk = [](const std::function<void()>& call) {
    return [call] { return empty_folder(), seconds_of(call); };
  };
  return {{row + "/ours", {}, {}, on_empty_disk(save)},
          {row + "/limit", {}, {}, on_empty_disk(timed(model, bare_write))}};
}

/// The checkpoint is saved from shards of rows, and loaded into shards along `Dim`.
template <int Dim>
std::vector<Timing> load_timings(const std::string& row, const std::vector<std::int64_t>& sizes) {
  const auto rows = std::make_shared<Model<0>>(sizes);
  empty_folder();
  sw::save(world(), rows->state, folder / "ours");
  bare_write(*rows);
  const auto load = [](Model<Dim>& model) { sw::load(world(), model.state, folder / "ours"); };
  return {{row + "/ours", timed(std::make_shared<Model<Dim>>(sizes), load)},
          {row + "/one read", timed(rows, bare_load)}};
}

std::vector<Timing> stall_timings(const std::string& row, const std::vector<std::int64_t>& sizes) {
  const auto model = std::make_shared<Model<0>>(sizes);
  const auto stall = [model](const BenchMesh& mesh) {
    empty_folder();
    sw::PendingSave saving;
    const double seconds = seconds_of([&] { saving = sw::save_async(mesh, model->state, folder / "ours"); });
    saving.wait();
    return seconds;
  };
  const auto copy_to = [model](void* target) {
    model->for_each(true, [&](const float* data, std::int64_t bytes, std::int64_t at) {
      std::memcpy(static_cast<std::byte*>(target) + at, data, bytes);
    });
  };
  const std::shared_ptr<void> kept = sw::detail::allocate_on_host(model->bytes());
  const auto copy_to_new = [=] {
    const sw::detail::Storage target = sw::detail::allocate_on_host(model->bytes());
    return seconds_of([&] { copy_to(target.get()); });
  };
  return {{row + "/ours", {}, {}, [=] { return stall(world()); }},
          {row + "/one copy", {}, {}, [=] { return seconds_of([&] { copy_to(kept.get()); }); }},
          {row + ", first on a mesh/ours", {}, {}, [=] { return stall(new_world()); }},
          {row + ", first on a mesh/one copy", {}, {}, copy_to_new}};
}

std::vector<Timing> growth_timings(const std::string& row, const std::vector<std::int64_t>& sizes) {
  const auto model = std::make_shared<Model<0>>(sizes);
  const auto save = [model] { sw::save(world(), model->state, folder / "ours"); };
  const auto load = [model] { sw::load(world(), model->state, folder / "ours"); };
  const auto with_memory = [](const std::function<void()>& call, const std::shared_ptr<double>& bytes) {
    double seconds = 0;
    *bytes = peak_bytes_during([&] { seconds = seconds_of(call); });
    return seconds;
  };
  const auto bytes = std::make_shared<double>();
  return {{row + "/save", {}, {}, [=] { return empty_folder(), with_memory(save, bytes); }},
          {row + "/save, extra megabytes", {}, {}, [=] { return *bytes / 1e6; }},
          {row + "/load", {}, {}, [=] { return with_memory(load, bytes); }},
          {row + "/load, extra megabytes", {}, {}, [=] { return *bytes / 1e6; }}};
}

[[maybe_unused]] const bool checkpoint_registered = [] {
  const bool is_alone = backend_name() == "solo";
  if (!is_alone && backend_name() != "mpi") return false;
  const std::string ranks = is_alone ? " on 1 rank" : " on 2 ranks";
  for (const std::string model : {"gpt2", "vit", "small"}) {
    const std::string row = model + ranks;
    const auto add = [&](const std::string& name, auto timings) {
      add_group(name, [=] { return timings(name, model_sizes(model)); });
    };
    add("save/" + row, save_timings);
    add("load/" + row, load_timings<0>);
    if (is_alone) add("save/" + row + " beside safetensors", save_timings);
    if (is_alone) add("load/" + row + " beside safetensors", load_timings<0>);
    if (!is_alone) add("load/" + row + ", rows to columns", load_timings<1>);
    add("stall/" + row, stall_timings);
  }
  const auto add_growth = [&](const std::string& name, std::size_t parameters, std::int64_t size) {
    const std::string row = "growth/" + name + ranks;
    add_group(row, [=] { return growth_timings(row, std::vector<std::int64_t>(parameters, size)); });
  };
  add_growth("10,002 tensors", 3'334, 256);
  add_growth("100,002 tensors", 33'334, 256);
  add_growth("1.5 GB", 10, 768 << 14);
  // It needs that much memory and disk, and minutes.
  if (std::getenv("SHARDWISE_BENCH_HUGE") != nullptr) add_growth("15 GB", 100, 768 << 14);
  return true;
}();

}  // namespace
