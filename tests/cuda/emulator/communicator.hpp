// The state of the fake NCCL, which its communicators and its groups of transfers share.
#pragma once

#include <nccl.h>

#include <set>
#include <utility>

#include "runtime.hpp"

namespace emulator {

using Message = std::vector<char>;
/// The sender's rank and the receiver's.
using Direction = std::pair<int, int>;

/// What all ranks of one communicator share.
struct World {
  struct Gather {
    std::map<int, Message> parts;
    int readers = 0;
  };

  std::vector<ncclComm*> members;
  int joined = 0;
  std::set<Direction> senders_connected;
  std::set<Direction> receivers_connected;
  std::set<int> gatherers_connected;
  std::map<Direction, std::list<Message>> messages;
  std::map<int, Gather> gathers;  // by their number

  void wake_all() const;
};

struct Transfer {
  enum class Kind : std::uint8_t { send, receive, gather };

  Kind kind;
  const void* from;
  void* to;
  std::size_t bytes;  // for each rank
  int peer;
  /// A sum is a gather whose parts are then added up. A reduce-scatter keeps this rank's share of that.
  std::optional<ncclDataType_t> sum_type{};
  bool scatters = false;
  std::optional<int> gather_number{};  // set once this rank has given its part
  bool done = false;
};

/// One communicator's part of a group.
struct Group {
  ncclComm* comm = nullptr;
  Stream* stream = nullptr;
  std::vector<Transfer> transfers;
};

/// Whether every peer has come to connect the directions that the group uses.
bool is_connected(const Group& group);
ncclResult_t launch(const Group& group);

/// The error that has ended a communicator, or success.
ncclResult_t failure_of(const ncclComm& comm);

/// Runs the body of a call on a communicator, under the lock. It is a fault if the communicator is gone.
ncclResult_t communicator_call(ncclComm* comm, const std::function<ncclResult_t()>& body);

}  // namespace emulator

struct ncclComm {  // NOLINT(readability-identifier-naming)
  emulator::World* world = nullptr;
  int rank = 0;
  int size = 0;
  int gpu = 0;
  emulator::CommunicatorStatus status;
  bool broken = false;
  int gathers_started = 0;
  int graphs = 0;                           // the references that graphs hold
  std::optional<emulator::Group> deferred;  // a non-blocking communicator enqueues nothing until it is polled
  std::vector<emulator::Mark> unfinished;
};
