// The snippets of docs/checkpoints.md.
#include <random>

#include "support.hpp"

namespace checkpoint_tests::manual {

TEST_CASE("the manual's checkpoints") {
  on_line(2, [](const Line& mesh) {
    const SharedFolder run(mesh);
    Floats slice{1, 2}, gradient(2);
    const std::int64_t first = std::int64_t{2} * mesh.rank();
    // [slice]
    auto flat = sw::view<sw::Ragged<dp>>(mesh, slice, {.offset = first, .total = 4});
    // [/slice]
    sw::AdamW optimizer{mesh};
    optimizer.add("wte.weight", flat, sw::view<sw::Ragged<dp>>(mesh, gradient));
    int step = 100;
    std::mt19937 sampler;
    // [save]
    sw::StateDict mine;  // the trainer's own values
    mine.add("trainer.step", step);
    mine.add("trainer.sampler", sampler);  // a std::mt19937

    sw::save(mesh, {optimizer.state(), mine}, run / "step-100");  // run is a std::filesystem::path
    // [/save]
    step = 0;
    slice[0] = 7;
    // [resume]
    sw::load(mesh, {optimizer.state(), mine}, run / "step-100");
    // [/resume]
    CHECK((step == 100 && slice[0] == 1));
    // [async]
    sw::PendingSave saving = sw::save_async(mesh, {optimizer.state(), mine}, run / "latest");
    optimizer.step();  // the checkpoint has the state from before this step
    saving.wait();
    // [/async]
    CHECK((contents_of(run / "latest") == contents_of(run / "step-100")));
    // [export]
    const auto rename = [](const std::string& name) { return name.ends_with(".weight") ? "transformer." + name : ""; };
    sw::save(mesh, optimizer.state(), run / "export", {.rename = rename, .cast = sw::DType::bf16});
    // [/export]
    CHECK(names_in(run / "export") == "transformer.wte.weight");
    slice[0] = 7;
    // [import]
    const sw::LoadResult loaded =
        sw::load(mesh, optimizer.state(), run / "export", {.rename = rename, .cast = true, .ignore_extra = true});
    // [/import]
    CHECK(loaded.extra.empty());
    CHECK(slice == Floats{1, 2});
    // [list]
    const std::vector<sw::TensorInfo> tensors = sw::list_tensors(run / "export");
    // [/list]
    CHECK((tensors.size() == 1 && tensors[0].dtype == "BF16" && tensors[0].shape[0] == 4));
  });
}

}  // namespace checkpoint_tests::manual
