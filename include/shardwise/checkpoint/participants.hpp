// The ranks of one save or load: how they pass messages of any length, and how they fail together.
#pragma once

#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "../comm/report.hpp"

namespace shardwise::detail {

/// Appends a plain value, or a string, to a message.
template <class T>
void pack_into(std::string& message, const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    pack_into(message, value.size());
    message += value;
  } else {
    static_assert(std::is_trivially_copyable_v<T>);
    message.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

/// Takes the next one from a message.
template <class T>
T unpack_from(std::string_view& message) {
  T value;
  std::size_t bytes = sizeof value;
  if constexpr (std::is_same_v<T, std::string>) {
    bytes = unpack_from<std::size_t>(message);
    value = message.substr(0, bytes);
  } else {
    std::memcpy(&value, &message.front(), bytes);
  }
  message.remove_prefix(bytes);
  return value;
}

struct PeerBytes {
  int peer;
  std::string bytes{};
};

class Participants {
 public:
  /// Errors start with `operation`.
  Participants(Channel& ranks, const char* operation) : channel(ranks), operation_(operation) {}

  Channel& channel;
  Problems problems;

  [[nodiscard]] int rank() const { return channel.rank(); }
  [[nodiscard]] int size() const { return channel.size(); }

  /// Runs local work, unless this rank has a problem already. What it throws becomes one.
  void attempt(FunctionRef<void()> work) {
    if (problems.empty()) catch_into(problems, work);
  }

  /// Collective. If any rank has a problem, all throw the same `Exception`.
  template <class Exception = Error>
  void agree(const char* outcome = "nothing was changed") {
    const std::string report = gather_lines(channel, problems.lines());
    if (!report.empty()) fail<Exception>({operation_, " failed, and ", outcome, ":", report});
  }

  /// Sends `outgoing` and fills `incoming`. Each list has a peer at most once, and that may be this rank.
  void exchange(const std::vector<PeerBytes>& outgoing, std::vector<PeerBytes>& incoming) {
    std::vector<std::size_t> lengths(outgoing.size() + incoming.size());
    std::vector<Send> sends;
    std::vector<Receive> receives;
    const std::string* own = nullptr;
    std::size_t* length = lengths.data();
    for (const PeerBytes& message : outgoing) {
      *length = message.bytes.size();
      if (message.peer == rank()) own = &message.bytes;
      if (message.peer != rank()) sends.push_back({message.peer, length++, sizeof *length});
    }
    const std::size_t* next_length = length;
    for (const PeerBytes& message : incoming) {
      if (message.peer != rank()) receives.push_back({message.peer, length++, sizeof *length});
    }
    channel.exchange(sends, receives);
    sends.clear();
    receives.clear();
    for (const auto& [peer, bytes] : outgoing) {
      if (peer != rank() && !bytes.empty()) sends.push_back({peer, bytes.data(), bytes.size()});
    }
    for (auto& [peer, bytes] : incoming) {
      if (peer == rank() && own != nullptr) bytes = *own;
      if (peer != rank()) bytes.resize(*next_length++);
      if (peer != rank() && !bytes.empty()) receives.push_back({peer, bytes.data(), bytes.size()});
    }
    channel.exchange(sends, receives);
  }

  /// Collective. Gives rank 0's bytes to all, down a binary tree.
  std::string broadcast(std::string bytes) {
    if (rank() > 0) bytes = receive(rank() - lowest_bit(rank()));
    for (int gap = subtree_size() / 2; gap > 0; gap /= 2) {
      if (rank() + gap < size()) bytes = send(rank() + gap, std::move(bytes));
    }
    return bytes;
  }

  /// Collective. Merges a value from each rank, in rank order. `pack` gives this rank's value, `merge` adds another to
  /// it, and the result is the packed total.
  std::string merge_all(FunctionRef<std::string()> pack, FunctionRef<void(std::string_view)> merge) {
    for (int gap = 1; gap < subtree_size() && rank() + gap < size(); gap *= 2) merge(receive(rank() + gap));
    if (rank() > 0) send(rank() - lowest_bit(rank()), pack());
    return broadcast(rank() == 0 ? pack() : std::string());
  }

  /// Collective. All ranks' bytes, one after the other.
  std::string concatenate(std::string bytes) {
    return merge_all([&] { return bytes; }, [&](std::string_view more) { bytes += more; });
  }

 private:
  static int lowest_bit(int number) { return number & -number; }

  [[nodiscard]] int subtree_size() const { return rank() > 0 ? lowest_bit(rank()) : 2 << top_bit(size()); }

  /// Hands the bytes back, so that a long message need not be copied.
  std::string send(int peer, std::string bytes) {
    std::vector<PeerBytes> outgoing;
    std::vector<PeerBytes> none;
    outgoing.push_back({peer, std::move(bytes)});
    exchange(outgoing, none);
    return std::move(outgoing[0].bytes);
  }

  std::string receive(int peer) {
    std::vector<PeerBytes> incoming{{peer}};
    exchange({}, incoming);
    return std::move(incoming[0].bytes);
  }

  const char* operation_;
};

}  // namespace shardwise::detail
