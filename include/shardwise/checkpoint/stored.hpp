// A checkpoint that is open for reading: its files, and the whole tensors that they hold between them.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "block.hpp"
#include "folder.hpp"
#include "parse_header.hpp"

namespace shardwise::detail {

struct StoredBlock {
  const WeightFile* file;
  const HeaderEntry* entry;
  std::int64_t first_chunk;  // among those of all files
  Block block{};
};

struct StoredTensor {
  const StoredType* type = nullptr;
  Extents shape;
  std::vector<StoredBlock> blocks;  // only PyTorch's sharded writer makes more than one

  [[nodiscard]] std::int64_t count() const { return product_of(shape); }
  [[nodiscard]] const std::string& path() const { return blocks[0].file->file.path().native(); }

  /// `spare` is as long as `to`, and is needed only if there are several blocks.
  void read(ElementRange range, std::byte* to, std::byte* spare) const {
    const int size = type->bytes();
    for (const StoredBlock& stored : blocks) {
      const ElementRange own = stored.block.own_within(range);
      const bool has_all = own.count == range.count;
      stored.file->read(*stored.entry, has_all ? to : spare, own.count * size, own.first * size);
      if (!has_all) stored.block.copy(Direction::unpack, range, to, spare, size);
    }
  }

  [[nodiscard]] std::string read_all() const {
    std::string bytes(count() * type->bytes(), '\0');
    std::vector<std::byte> spare(blocks.size() > 1 ? bytes.size() : 0);
    read({0, count()}, reinterpret_cast<std::byte*>(bytes.data()), spare.data());
    return bytes;
  }
};

class StoredCheckpoint {
 public:
  std::deque<WeightFile> files;
  std::map<std::string_view, StoredTensor> tensors;
  std::int64_t chunks = 0;

  /// `path` is a folder, an index or a safetensors file. Throws if it holds no sound checkpoint.
  explicit StoredCheckpoint(const Path& path) {
    std::error_code ignored;  // opening it gives the cause
    if (!std::filesystem::is_directory(path, ignored)) {
      path.extension() == ".json" ? open_index(path) : open_file(path);
    } else if (!open_folder(path)) {
      refuse_folder(path);
    }
    for (auto& [name, tensor] : tensors) join_blocks(name, tensor);
  }

  StoredCheckpoint(const StoredCheckpoint&) = delete;
  StoredCheckpoint& operator=(const StoredCheckpoint&) = delete;

  /// Whether the folder has files that would be opened.
  static bool is_in(const Path& folder) {
    return is_in_folder(folder / single_file_name) || is_in_folder(folder / index_name) ||
           std::ranges::any_of(names_in(folder), is_pytorch_shard);
  }

  /// Null if there is none.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const {
    const auto found = tensors.find(name);
    return found != tensors.end() ? &found->second : nullptr;
  }

 private:
  /// Returns whether the folder has a checkpoint.
  bool open_folder(const Path& folder) {
    if (is_in_folder(folder / single_file_name)) {
      open_file(folder / single_file_name);
    } else if (is_in_folder(folder / index_name)) {
      open_index(folder / index_name);
    } else {
      for (const std::string& name : names_in(folder)) {
        if (is_pytorch_shard(name)) open_file(folder / name);
      }
    }
    return !files.empty();
  }

  [[noreturn]] static void refuse_folder(const Path& folder) {
    std::string advice;
    for (const std::string& name : names_in(folder)) {
      if ((name.ends_with(weights_extension) && !checksum_in_name(name)) || name.ends_with(".safetensors.index.json")) {
        advice = text({"; to load ", name, ", pass its path"});
      } else if (advice.empty() && (name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".distcp"))) {
        advice = text({"; ", name, " is a pickled PyTorch file, so convert it to safetensors"});
      }
    }
    fail({folder.native(), " holds no checkpoint: it has neither ", single_file_name, " nor ", index_name, advice});
  }

  void open_file(const Path& path) {
    const WeightFile& file = files.emplace_back(path);
    for (const HeaderEntry& entry : file.header.entries)
      tensors[entry.name].blocks.push_back({&file, &entry, chunks + entry.first_chunk});
    if (!file.header.entries.empty())
      chunks += file.header.entries.back().first_chunk + file.header.entries.back().chunks();
  }

  void open_index(const Path& path) {
    const Index index = Index::read(path);
    if (index.file_of.empty()) fail({path.native(), " is not a valid index: its weight_map is empty"});
    const Path folder = path.parent_path();
    bool is_ours = true;
    std::int64_t total_size = 0;
    for (const std::string& name : index.files()) {
      if (!is_in_folder(folder / name)) fail({path.native(), " lists ", name, ", which is missing"});
      open_file(folder / name);
      const Header& header = files.back().header;
      const std::optional<std::uint64_t> named = checksum_in_name(name);
      if (named && header.has_checksums && named != header.checksum())
        fail({files.back().file.path().native(),
              " does not have the checksum in its name, so it is another save's file"});
      is_ours &= named && header.has_checksums;
      for (const HeaderEntry& entry : header.entries) total_size += entry.end - entry.begin;
    }
    for (const auto& [name, file_name] : index.file_of) {
      const StoredTensor* tensor = find(name);
      if (tensor == nullptr || (tensor->blocks.size() == 1 && tensor->path() != (folder / file_name).native()))
        fail({path.native(), " puts ", quoted_text(name), " in ", file_name, ", which has no such tensor"});
    }
    // Other writers do not agree on what the total counts.
    if (is_ours && (index.total_size != total_size || index.file_of.size() != tensors.size()))
      fail({path.native(), " is damaged: its total_size or its weight_map does not match its files"});
  }

  static void join_blocks(std::string_view name, StoredTensor& tensor) {
    const HeaderEntry& first = *tensor.blocks[0].entry;
    tensor.type = first.type;
    tensor.shape = first.shape;
    if (tensor.blocks.size() == 1 && std::ranges::all_of(first.offset, [](std::int64_t at) { return at == 0; }))
      return static_cast<void>(tensor.blocks[0].block = Block::whole(tensor.count()));
    for (const StoredBlock& stored : std::span(tensor.blocks).subspan(1)) {
      if (stored.entry->offset.empty() || first.offset.empty())
        fail(
            {tensor.path(), " and ", stored.file->file.path().native(), " have a duplicate name, ", quoted_text(name)});
    }
    for (const StoredBlock& stored : tensor.blocks) {
      const HeaderEntry& entry = *stored.entry;
      const std::string& path = stored.file->file.path().native();
      if (entry.type != first.type || entry.shape.size() != first.shape.size())
        fail({path, " does not have the same type and number of dimensions for ", quoted_text(name), " as ",
              tensor.path()});
      if (entry.shape.size() > max_dims)
        fail({path, " has a block of ", quoted_text(name), " with more than ", max_dims, " dimensions"});
      for (std::size_t dim = 0; dim < entry.shape.size(); ++dim)
        tensor.shape[dim] = larger(tensor.shape[dim], entry.offset[dim] + entry.shape[dim]);
    }
    Coverage coverage;
    const bool has_size = is_within(tensor.shape, max_elements);
    for (StoredBlock& stored : tensor.blocks) {
      const Box box = box_of(stored.entry->shape, stored.entry->offset);
      coverage.add(Coverage::of(box));
      if (has_size) stored.block = Block(box, tensor.shape);
    }
    if (!has_size || coverage.copies_of(box_of(tensor.shape)) != 1) {
      fail({tensor.path(), " has a block of ", quoted_text(name),
            ", whose blocks overlap or leave a hole; load the folder with the files of all ranks in it"});
    }
  }
};

}  // namespace shardwise::detail
