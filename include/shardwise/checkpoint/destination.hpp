// Where a save goes: its lock and temporary files, and the one rename or unlink that makes it the checkpoint there.
#pragma once

#include <sys/file.h>

#include <cstdio>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "save_plan.hpp"
#include "stored.hpp"

namespace shardwise::detail {

struct Destination {
  explicit Destination(const Path& given)
      : path(given),
        is_one_file(given.native().ends_with(weights_extension)),
        folder(is_one_file ? given.parent_path() : given),
        single_file(is_one_file ? given : given / single_file_name),
        prefix(text({".", single_file.filename().native(), ".saving"})) {}

  Path path;  // absolute, since a thread may use it after the working folder has changed
  bool is_one_file;
  Path folder;
  Path single_file;
  std::string prefix;  // of the names of the lock and the temporary files

  [[nodiscard]] Path lock() const { return folder / prefix; }

  [[nodiscard]] Path temporary(const std::string& token, std::size_t index) const {
    return folder / text({prefix, "-", token, "-", index});
  }

  /// An empty file that only this save has. The lock cannot serve, since SMB lets nobody else read a locked file.
  [[nodiscard]] Path marker(const std::string& token) const { return folder / text({prefix, "-", token}); }

  /// Throws unless this rank sees the marker that rank 0 has made, and may write beside it.
  void check_shared(const std::string& token) const {
    if (!is_in_folder(marker(token)))
      fail({folder.native(), " is not the folder that the first rank writes to; all ranks need one shared folder"});
    if (faccessat(AT_FDCWD, folder.c_str(), W_OK, AT_EACCESS) != 0) fail_on_path(folder, "written to");
  }
};

/// The first rank locks and changes the folder through this. Unless it commits, it leaves the folder as it was.
class Transaction {
 public:
  /// It makes the folder, and locks it against other saves.
  explicit Transaction(const Destination& to) : to_(to) {
    make_folder(to.folder);
    lock();
    remove_temporaries();
    std::random_device random;
    token_ = hexadecimal(hash_of(random(), random()));
    const File marker(to.marker(token_), O_WRONLY | O_CREAT | O_EXCL);
  }

  /// A rank that has died cannot remove its own temporary files.
  ~Transaction() {
    try {
      remove_temporaries();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save removes them
    }
  }

  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  /// It tells this save's temporary files from those of any other.
  [[nodiscard]] const std::string& token() const { return token_; }

  void refuse_dropped_names(const SavePlan& plan) const {
    if (!(to_.is_one_file ? is_in_folder(to_.path) : StoredCheckpoint::is_in(to_.folder))) return;
    constexpr const char* advice = "; pass {.replace = true} to overwrite it, or save elsewhere";
    std::optional<StoredCheckpoint> old;
    try {
      old.emplace(to_.path);
    } catch (const Error& error) {
      fail({"the checkpoint that is already there cannot be read: ", error.reason(), advice});
    }
    std::vector<std::string> dropped;
    for (const auto& [name, tensor] : old->tensors) {
      // A counter's name depends on whether the optimizers agree on it.
      const bool is_counter =
          tensor.type->dtype == DType::f64 && plan.kinds_of_counters.contains(last_word_of(std::string(name)));
      const auto [file, entry] = plan.find(name);
      if (file < 0 && !is_counter) dropped.emplace_back(name);
      if (const StoredType* type = file >= 0 ? plan.files[file].header.entries[entry].type : tensor.type;
          type->bits < tensor.type->bits)
        fail({to_.path.native(), " has ", quoted_text(name), " as ", tensor.type->name,
              ", which this save would narrow to ", type->name, advice});
    }
    // A load reads only the single file, but an index that lists it may list others, which the commit would remove.
    const Index index = to_.is_one_file ? Index() : index_at(to_.folder / index_name);
    if (index.files().contains(std::string(single_file_name))) {
      for (const auto& [name, file] : index.file_of) {
        if (old->find(name) == nullptr && plan.find(name).first < 0) dropped.push_back(name);
      }
    }
    if (!dropped.empty()) {
      fail({to_.path.native(), " has ", quoted_text(dropped[0]),
            dropped.size() > 1 ? text({" and ", dropped.size() - 1, " more"}) : "", ", which this save would drop",
            advice});
    }
  }

  /// The temporary files are on the disk, and have these checksums.
  void commit(const SavePlan& plan, const std::vector<std::uint64_t>& checksums) {
    const bool has_single_file = is_in_folder(to_.single_file);
    const std::set<std::string> old_files = to_.is_one_file ? std::set<std::string>() : note_old_files(has_single_file);
    std::set<std::string> kept;
    if (plan.files.size() == 1) {
      move(to_.temporary(token_, 0), to_.single_file);
    } else {
      kept = commit_numbered(plan, checksums, has_single_file);
    }
    is_committed_ = true;
    if (old_index_remover_) old_index_remover_->cancel();
    flush_folder(to_.folder);
    if (to_.is_one_file) return;
    // The index goes before its files, so that no crash leaves one that points at nothing.
    remove_files([&](const std::string& name) { return name == index_name && kept.empty(); });
    remove_files([&](const std::string& name) {
      const bool was_indexed =
          old_files.contains(name) && name.ends_with(weights_extension) && name != single_file_name;
      return !kept.contains(name) && (was_indexed || checksum_in_name(name) || is_pytorch_shard(name));
    });
    remove_files([&](const std::string& name) { return is_old_index(name); });
  }

  [[nodiscard]] bool is_committed() const { return is_committed_; }

 private:
  static void flush_folder(const Path& folder) { File(folder, O_RDONLY | O_DIRECTORY).flush(); }

  static void move(const Path& from, const Path& to) {
    if (std::rename(from.c_str(), to.c_str()) != 0) fail_on_path(to, "replaced");
  }

  void make_folder(const Path& folder) {
    std::error_code ignored;  // `mkdir` gives the cause
    if (std::filesystem::is_directory(folder, ignored)) return;
    if (!folder.has_filename()) return make_folder(folder.parent_path());
    make_folder(folder.parent_path());
    if (mkdir(folder.c_str(), 0777) != 0) {
      if (errno == EEXIST && std::filesystem::is_directory(folder, ignored)) return;
      fail_on_path(folder, "created as a folder");
    }
    made_folders_.add(folder);
    flush_folder(folder.parent_path());
  }

  /// The lock ends with its process, so a crash leaves none. Where the file system has no locks, saves go on without.
  void lock() {
    const File& file = lock_file_.emplace(to_.lock(), O_RDWR | O_CREAT | O_NOFOLLOW);
    const bool is_held = flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    // Its last holder may have removed it since it was opened.
    if (is_held || file.status().st_nlink == 0) fail({"another save to ", to_.path.native(), " is under way"});
    lock_remover_.emplace(to_.lock());
  }

  /// A file that stays only takes up room, so a failure is passed over.
  void remove_files(FunctionRef<bool(const std::string&)> is_unwanted) const {
    for (const std::string& name : names_in(to_.folder)) {
      if (is_unwanted(name)) unlink((to_.folder / name).c_str());
    }
  }

  void remove_temporaries() const {
    remove_files([&](const std::string& name) { return name.starts_with(to_.prefix + "-"); });
  }

  static void write_new_file(const Path& path, const std::string& bytes) {
    const File file(path, O_WRONLY | O_CREAT | O_EXCL);
    file.write(bytes.data(), std::ssize(bytes), 0);
    file.flush();
  }

  /// It is empty if there is none that can be read.
  static Index index_at(const Path& path) {
    try {
      return Index::read(path);
    } catch (const Error&) {
      return {};
    }
  }

  [[nodiscard]] Path old_index() const { return to_.folder / text({to_.prefix, ".index-", token_}); }
  [[nodiscard]] bool is_old_index(const std::string& name) const { return name.starts_with(to_.prefix + ".index-"); }

  /// Returns the files that older indexes list. Only its index tells another writer's weights from the user's other
  /// files, so a copy of that stays until they are gone, even through a crash.
  std::set<std::string> note_old_files(bool has_single_file) {
    std::set<std::string> files = index_at(to_.folder / index_name).files();
    const auto is_foreign = [](const std::string& name) { return !checksum_in_name(name); };
    const bool needs_copy = has_single_file ? !files.empty() : std::ranges::any_of(files, is_foreign);
    for (const std::string& name : names_in(to_.folder)) {
      if (is_old_index(name)) files.merge(index_at(to_.folder / name).files());
    }
    if (needs_copy) {
      const File index(to_.folder / index_name, O_RDONLY);
      std::string bytes(index.status().st_size, '\0');
      index.read(bytes.data(), std::ssize(bytes), 0);
      old_index_remover_.emplace(old_index());
      write_new_file(old_index(), bytes);
    }
    return files;
  }

  /// The single file wins over the index, so removing it is what commits. If that fails, the older index comes back.
  void remove_single_file() const {
    try {
      flush_folder(to_.folder);
      if (unlink(to_.single_file.c_str()) != 0) fail_on_path(to_.single_file, "removed");
    } catch (...) {
      const Path index = to_.folder / index_name;
      if (std::rename(old_index().c_str(), index.c_str()) != 0) unlink(index.c_str());
      throw;
    }
  }

  /// Returns the files' names. An older file of the same name has the same contents, so replacing it changes nothing.
  std::set<std::string> commit_numbered(const SavePlan& plan, const std::vector<std::uint64_t>& checksums,
                                        bool has_single_file) {
    Index index{.file_of = {}, .total_size = 0};
    std::vector<PathRemover> new_files;
    for (std::size_t i = 0; i < plan.files.size(); ++i) {
      const std::string name = numbered_file_name(i, plan.files.size(), checksums[i]);
      if (!is_in_folder(to_.folder / name)) new_files.emplace_back(to_.folder / name);
      move(to_.temporary(token_, i), to_.folder / name);
      for (const HeaderEntry& entry : plan.files[i].header.entries) {
        index.file_of.emplace_hint(index.file_of.end(), entry.name, name);
        index.total_size = index.total_size.value_or(0) + entry.end - entry.begin;
      }
    }
    const Path temporary = to_.temporary(token_, plan.files.size());
    write_new_file(temporary, index.bytes());
    flush_folder(to_.folder);
    std::set<std::string> names = index.files();
    // Nothing may fail once the older checkpoint is gone, or the new one's files would be removed too.
    move(temporary, to_.folder / index_name);
    if (has_single_file) remove_single_file();
    for (PathRemover& new_file : new_files) new_file.cancel();
    return names;
  }

  /// They are removed if they are still empty, the innermost first.
  struct MadeFolders {
    std::vector<PathRemover> removers;

    void add(const Path& folder) { removers.emplace_back(folder); }
    ~MadeFolders() {
      while (!removers.empty()) removers.pop_back();
    }
  };

  const Destination& to_;
  MadeFolders made_folders_;
  std::optional<File> lock_file_;
  std::optional<PathRemover> lock_remover_;  // it goes before the lock is released
  std::optional<PathRemover> old_index_remover_;
  std::string token_;
  bool is_committed_ = false;
};

}  // namespace shardwise::detail
