// Finds out why the ranks' records disagree, and throws the same error on all of them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "../comm/report.hpp"
#include "../kernels/measure/record.hpp"
#include "checked_list.hpp"
#include "signature.hpp"

namespace shardwise::detail {

/// All that one rank says about a call, for the others to agree with.
struct CallDescription {
  const Signature& signature;
  const CheckedList& tensors;
  const Problems& problems;
  std::span<const SharedValue> shared{};
};

/// Two neighbours in one group whose listings differ.
struct ListMismatch {
  std::uint64_t group = 0;
  int rank = -1;
  int neighbour = -1;
};

SHARDWISE_COLD inline ListMismatch find_mismatch(Channel& channel, std::span<const Listing> listings) {
  struct Claim {
    std::uint64_t group;
    std::uint64_t hash;
    std::int64_t neighbour;  // -1 in an unused slot
  };
  std::size_t slots = 1;
  for (const std::uint64_t count : channel.all_gather<std::uint64_t>(listings.size())) {
    slots = larger<std::size_t>(slots, count);
  }
  Array<Claim> mine;
  for (const Listing& listing : listings) {
    mine.push_back({listing.ranks.id(), listing.hash, channel.member(listing.ranks.rank_of(listing.next_member()))});
  }
  while (static_cast<std::size_t>(mine.size()) < slots) mine.push_back({0, 0, -1});
  Array<Claim> all;
  channel.all_gather(mine.data(), all.resize(slots * channel.size()), slots * sizeof(Claim));
  for (int i = 0; i < all.size(); ++i) {
    bool matched = all[i].neighbour < 0;
    for (std::size_t slot = 0; !matched && slot < slots; ++slot) {
      const Claim& theirs = all[all[i].neighbour * slots + slot];
      matched = theirs.group == all[i].group && theirs.hash == all[i].hash;
    }
    if (!matched) return {all[i].group, static_cast<int>(i / slots), static_cast<int>(all[i].neighbour)};
  }
  return {};
}

/// Between the two ranks of a mismatch: what this one lists at the first place where they differ.
SHARDWISE_COLD inline std::string first_difference(Channel& channel, const CheckedList& table, std::uint64_t group,
                                                   int peer) {
  Array<int> indices;
  Array<std::uint64_t> mine;
  for (int i = 0; i < table.states.size(); ++i) {
    for (const ListPosition list_position : {table.states[i].list_position, table.states[i].pending}) {
      if (list_position.sharing < 0 || table.sharings.listing_of(list_position).ranks.id() != group) continue;
      indices.push_back(i);
      mine.push_back(list_position.hash);
    }
  }
  const auto swap_with_peer = [&](const void* out, void* in, std::size_t bytes) {
    const Send send{peer, out, bytes};
    const Receive receive{peer, in, bytes};
    if (bytes > 0) channel.exchange({&send, 1}, {&receive, 1});
  };
  const int length = mine.size();
  int their_length = 0;
  swap_with_peer(&length, &their_length, sizeof length);
  const int common = smaller(length, their_length);
  Array<std::uint64_t> theirs;
  swap_with_peer(mine.data(), theirs.resize(common), common * sizeof(std::uint64_t));
  int at = 0;
  while (at < common && mine[at] == theirs[at]) ++at;
  return text({"lists ", at < length ? table.entries()[indices[at]].label() : "nothing",
               at < length && table.entries()[indices[at]].memory.on_cuda ? " on cuda" : "", " as number ", at + 1,
               " of ", length, " that it shares with rank ", channel.mesh_rank(peer)});
}

[[noreturn]] SHARDWISE_COLD inline void fail_alone(std::string_view operation, const Problems& problems) {
  std::string message = text({operation, ": bad input, so nothing was changed:"});
  append_indented(message, "", problems.lines());
  throw Error(message);
}

/// Collective, once the ranks' lists of tensors have been found to agree.
[[noreturn]] SHARDWISE_COLD inline void fail_on_shared_values(Channel& channel, const CallDescription& call) {
  Array<Listing> listings;
  for (const SharedValue& value : call.shared) listings.push_back(value.listing);
  const ListMismatch mismatch = find_mismatch(channel, listings);
  std::string mine;
  for (const SharedValue& value : call.shared) {
    if (channel.rank() == mismatch.rank && value.listing.ranks.id() == mismatch.group)
      mine = text({"has other ", value.what, " than rank ", channel.mesh_rank(mismatch.neighbour)});
  }
  fail_together(
      channel,
      text({call.signature.operation(), ": ranks that share a tensor must treat it alike, so nothing was changed:"}),
      mine);
}

/// Collective.
[[noreturn]] SHARDWISE_COLD inline void fail_disagreement(Channel* channel, Fault fault, const CallDescription& call) {
  const char* operation = call.signature.operation();
  const CheckedList& table = call.tensors;
  if (channel == nullptr) fail_alone(operation, call.problems);
  if (fault == Fault::calls_differ) {
    fail_with_differences(*channel,
                          "ranks must make the same call with the same options:", call.signature.description());
  }
  if (fault == Fault::bad_input) {
    fail_together(*channel, text({operation, ": bad input, so nothing was changed:"}), call.problems.lines());
  }
  const ListMismatch mismatch = find_mismatch(*channel, table.sharings.listings);
  if (mismatch.rank < 0) fail_on_shared_values(*channel, call);
  std::string mine;
  if (channel->rank() == mismatch.rank) mine = first_difference(*channel, table, mismatch.group, mismatch.neighbour);
  if (channel->rank() == mismatch.neighbour) mine = first_difference(*channel, table, mismatch.group, mismatch.rank);
  fail_together(*channel,
                text({operation,
                      ": ranks that share tensors must list the same ones in the same order, under the same names "
                      "(what is one rank's own is Ragged):"}),
                mine);
}

}  // namespace shardwise::detail
