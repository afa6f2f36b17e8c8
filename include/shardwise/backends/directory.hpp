// Lets processes that share nothing but a directory find each other.
#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "store.hpp"

namespace shardwise {

/// Says where ranks meet to connect a `Gloo` or an `Nccl` back end, and which of them this process is. Files left by an
/// earlier run do no harm, but two jobs must not meet in one directory at the same time.
struct Rendezvous {
  std::filesystem::path directory;    ///< A directory that all ranks can read and write.
  int rank = 0;                       ///< This process's rank, from 0.
  int size = 0;                       ///< The number of ranks.
  Timeout timeout = default_timeout;  ///< How long to wait for a peer, while connecting and afterwards.
};

namespace detail {

/// A key-value store in a directory. Its keys carry a token that only the live ranks know.
class DirectoryStore final : public Store {
 public:
  /// Collective. Each rank posts a fresh token, and rank 0 answers under that token with its own,
  /// so no file from an earlier run can pass for an answer.
  explicit DirectoryStore(const Rendezvous& meeting)
      : directory_(meeting.directory), deadline_(checked_timeout(meeting.timeout)), token_(fresh_token()) {
    if (meeting.rank < 0 || meeting.rank >= meeting.size) {
      fail({"a rendezvous needs 0 <= rank < size, but got rank ", meeting.rank, " and size ", meeting.size});
    }
    std::error_code error;
    std::filesystem::create_directories(directory_, error);
    if (error) fail({"cannot create the rendezvous directory ", directory_.string(), ": ", error.message()});
    if (meeting.rank == 0) {
      welcome_all(meeting.size);
    } else {
      introduce(meeting.rank, meeting.size);
    }
  }

  void set(const std::string& key, const std::string& value) override { write(token_ + "." + key, value); }

  std::string get(const std::string& key) override { return await(token_ + "." + key, "the key " + key); }

  void finish() override {
    std::error_code ignored;
    for (const auto& path : written_) std::filesystem::remove(path, ignored);
  }

 private:
  static std::string fresh_token() {
    std::random_device random;
    return text({random(), "-", random(), "-", random()});
  }

  void introduce(int rank, int size) {
    write(text({"hello.", rank}), token_);
    const std::string welcome = await("welcome." + token_, "rank 0");
    token_ = welcome.substr(0, welcome.find(' '));
    set(text({"joined.", rank}), text({size}));
    require_same_size(rank, text({size}), welcome.substr(token_.size() + 1));
  }

  void welcome_all(int size) {
    std::vector<std::string> answered(size);
    for (int waiting_for = 1; waiting_for < size;) {
      for (int rank = waiting_for; rank < size; ++rank) {
        const auto hello = read(text({"hello.", rank}));
        if (!hello || *hello == answered[rank] || hello->find_first_not_of("0123456789-") != std::string::npos)
          continue;
        answered[rank] = *hello;
        write("welcome." + *hello, text({token_, " ", size}));
      }
      for (; waiting_for < size; ++waiting_for) {
        const auto their_size = read(text({token_, ".joined.", waiting_for}));
        if (!their_size) break;
        require_same_size(waiting_for, *their_size, text({size}));
      }
      if (waiting_for < size) pause(text({"rank ", waiting_for}));
    }
  }

  static void require_same_size(int rank, const std::string& its_size, const std::string& first_size) {
    if (its_size != first_size) fail({"rank 0 expects ", first_size, " ranks, but rank ", rank, " expects ", its_size});
  }

  void pause(const std::string& awaited) const {
    if (deadline_.passed()) deadline_.expire(text({awaited, " in ", directory_.string()}));
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }

  [[nodiscard]] std::string await(const std::string& name, const std::string& awaited) const {
    for (;; pause(awaited)) {
      if (auto value = read(name)) return *value;
    }
  }

  [[nodiscard]] std::filesystem::path path_of(std::string name) const {
    for (char& c : name) c = c == '/' ? '.' : c;
    return directory_ / ("shardwise." + name);
  }

  [[nodiscard]] std::optional<std::string> read(const std::string& name) const {
    std::ifstream file(path_of(name), std::ios::binary);
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  // Renaming makes the whole value appear at once.
  void write(const std::string& name, const std::string& value) {
    const auto draft = path_of(name + ".draft");
    std::ofstream file(draft, std::ios::binary);
    file << value;
    file.close();
    std::error_code error;
    if (file) std::filesystem::rename(draft, path_of(name), error);
    if (!file || error) fail({"cannot write to the rendezvous directory ", directory_.string()});
    written_.push_back(path_of(name));
  }

  std::filesystem::path directory_;
  Deadline deadline_;
  std::string token_;
  std::vector<std::filesystem::path> written_;
};

}  // namespace detail
}  // namespace shardwise
