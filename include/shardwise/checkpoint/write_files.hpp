// Moves the ranks' blocks to the writers of some files, a few megabytes at a time, and writes them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "assign_senders.hpp"
#include "file_output.hpp"

namespace shardwise::detail {

/// Files that are written at the same time, each by another rank.
class FileBatch {
 public:
  static constexpr int most_files = 64;

  /// The writers are spread evenly over the ranks, and so over their hosts.
  FileBatch(Participants& ranks, std::span<PlannedFile> files, GrowingBuffer::Allocate allocate)
      : ranks_(ranks),
        // A rank may have to send a whole window to each writer.
        window_bytes_(std::clamp<std::int64_t>(most_files / std::ssize(files), 1, 2) << 20),
        outbox_(allocate),
        inbox_(allocate),
        spare_(allocate) {
    for (PlannedFile& file : files) {
      const auto writer = static_cast<int>(std::ssize(streams_) * ranks.size() / std::ssize(files));
      if (writer == ranks.rank()) own_file_ = static_cast<int>(streams_.size());
      streams_.push_back({&file, writer});
    }
  }

  /// The index of the file that this rank writes, or -1.
  [[nodiscard]] int own_file() const { return own_file_; }

  /// Collective. Writes this rank's file, if it has one, to `path` and returns its checksum. All ranks throw together.
  std::uint64_t write(const Path& path) {
    assign_senders();
    if (own_file_ >= 0) ranks_.attempt([&] { output_.emplace(path, streams_[own_file_].file->header); });
    ranks_.agree();
    while (next_windows()) move_windows();
    std::uint64_t checksum = 0;
    if (output_) ranks_.attempt([&] { checksum = output_->finish(); });
    ranks_.agree();
    return checksum;
  }

 private:
  /// Whole chunks of one slot.
  struct Segment {
    int slot;
    ElementRange range;
  };

  /// The progress of one file, which all ranks follow.
  struct Stream {
    PlannedFile* file;
    int writer;
    std::vector<Offer> to_send{};  // this rank's offers that the writer has taken
    std::vector<Segment> window{};
    int slot = 0;
    std::int64_t done = 0;  // elements of that slot

    [[nodiscard]] const HeaderEntry& entry(int of_slot) const {
      return file->header.entries[file->slots[of_slot].entry];
    }
    [[nodiscard]] const Item& item(const Offer& offer) const { return *file->contributions[offer.index].item; }
  };

  /// The elements of one offer that lie in one segment.
  struct Part {
    const Offer* offer;
    const Segment* segment;
    ElementRange own;
    std::int64_t bytes;
    std::byte* data = nullptr;
  };

  void assign_senders() {
    std::vector<PeerBytes> to_writers;
    to_writers.reserve(streams_.size());
    for (const Stream& stream : streams_) to_writers.push_back({stream.writer, offers_for(*stream.file)});
    std::vector<PeerBytes> of_ranks;
    for (int rank = 0; own_file_ >= 0 && rank < ranks_.size(); ++rank) of_ranks.push_back({rank});
    ranks_.exchange(to_writers, of_ranks);
    std::size_t bytes = 0;
    for (const PeerBytes& message : of_ranks) bytes += message.bytes.size();
    to_receive_.reserve(bytes / sizeof(Offer));
    for (PeerBytes& message : of_ranks) {
      for (std::string_view rest = message.bytes; !rest.empty();) to_receive_.push_back(unpack_from<Offer>(rest));
      std::string().swap(message.bytes);
    }
    if (own_file_ >= 0) choose_offers(to_receive_, *streams_[own_file_].file, ranks_);
    for (const Offer& offer : to_receive_) {
      if (offer.rank != ranks_.rank()) pack_into(of_ranks[offer.rank].bytes, offer.index);
    }
    ranks_.exchange(of_ranks, to_writers);
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      std::string_view taken = to_writers[i].bytes;
      streams_[i].to_send.reserve(taken.size() / sizeof(int));
      while (!taken.empty()) streams_[i].to_send.push_back(offer_of(*streams_[i].file, unpack_from<int>(taken)));
    }
  }

  [[nodiscard]] Offer offer_of(const PlannedFile& file, int index) const {
    return {file.contributions[index].slot, ranks_.rank(), index, file.contributions[index].item->block, 0};
  }

  std::string offers_for(const PlannedFile& file) {
    std::string message;
    message.reserve(file.contributions.size() * sizeof(Offer));
    for (int index = 0; index < std::ssize(file.contributions); ++index) {
      const Contribution& mine = file.contributions[index];
      Offer offer = offer_of(file, index);
      if (file.slots[mine.slot].has_copies)
        ranks_.attempt([&] { offer.checksum = checksum_of_item(*mine.item, inbox_, spare_); });
      pack_into(message, offer);
    }
    return message;
  }

  /// Returns whether any file has data left.
  bool next_windows() {
    bool any = false;
    for (Stream& stream : streams_) {
      stream.window.clear();
      for (std::int64_t room = window_bytes_; room >= chunk_bytes && stream.slot < std::ssize(stream.file->slots);) {
        const HeaderEntry& entry = stream.entry(stream.slot);
        const int size = entry.type->bytes();
        const std::int64_t left = (entry.end - entry.begin) / size - stream.done;
        const std::int64_t count = smaller(left, room / chunk_bytes * chunk_bytes / size);
        if (count > 0) stream.window.push_back({stream.slot, {stream.done, count}});
        room -= count * size;
        stream.done = count < left ? stream.done + count : 0;
        stream.slot += count < left ? 0 : 1;
      }
      any |= !stream.window.empty();
    }
    return any;
  }

  static std::vector<Part> parts_of(const std::vector<Offer>& offers, const Stream& stream) {
    std::vector<Part> parts;
    for (const Segment& segment : stream.window) {
      for (const Offer& offer : std::ranges::equal_range(offers, segment.slot, {}, &Offer::slot)) {
        const ElementRange own = offer.block.own_within(segment.range);
        if (own.count > 0)
          parts.push_back({&offer, &segment, own, own.count * stream.entry(segment.slot).type->bytes()});
      }
    }
    return parts;
  }

  /// After a problem a rank goes on exchanging, so that the others do not wait for it.
  void move_windows() {
    std::vector<Send> sends;
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      if (streams_[i].writer != ranks_.rank()) prepare_send(i, sends);
    }
    std::vector<Receive> receives;
    std::vector<Part> parts;
    if (own_file_ >= 0) parts = parts_of(to_receive_, streams_[own_file_]);
    prepare_receives(parts, receives);
    ranks_.channel.exchange(sends, receives);
    if (output_) ranks_.attempt([&] { write_window(parts, *output_); });
  }

  void prepare_send(std::size_t index, std::vector<Send>& sends) {
    const Stream& stream = streams_[index];
    const std::vector<Part> parts = parts_of(stream.to_send, stream);
    if (parts.empty()) return;
    if (const std::byte* data = stream.item(*parts[0].offer).in_place(parts[0].own);
        data != nullptr && parts.size() == 1)
      return sends.push_back({stream.writer, data, static_cast<std::size_t>(parts[0].bytes)});
    std::byte* data = outbox_.with_room_for(std::ssize(streams_) * window_bytes_) + index * window_bytes_;
    std::size_t bytes = 0;
    for (const Part& part : parts) {
      ranks_.attempt([&] { stream.item(*part.offer).read(part.own, data + bytes, spare_); });
      bytes += part.bytes;
    }
    sends.push_back({stream.writer, data, bytes});
  }

  /// Gives each part a place. One rank's parts follow each other, as in its message.
  void prepare_receives(std::vector<Part>& parts, std::vector<Receive>& receives) {
    std::vector<Part*> by_rank;
    by_rank.reserve(parts.size());
    for (Part& part : parts) by_rank.push_back(&part);
    // This rank's own come first, where they are aligned for a conversion.
    std::ranges::stable_sort(
        by_rank, {}, [&](const Part* part) { return part->offer->rank == ranks_.rank() ? -1 : part->offer->rank; });
    std::byte* next = parts.empty() ? nullptr : inbox_.with_room_for(window_bytes_);
    for (Part* part : by_rank) {
      const int rank = part->offer->rank;
      part->data = std::exchange(next, next + part->bytes);
      if (rank == ranks_.rank()) continue;
      if (receives.empty() || receives.back().peer != rank) receives.push_back({rank, part->data, 0});
      receives.back().bytes += part->bytes;
    }
  }

  void write_window(std::vector<Part>& parts, FileOutput& output) {
    const Stream& stream = streams_[own_file_];
    for (Part& part : parts) {
      if (part.offer->rank == ranks_.rank()) {
        const Item& item = stream.item(*part.offer);
        if (std::byte* in_place = item.in_place(part.own)) {
          part.data = in_place;
        } else {
          item.read(part.own, part.data, spare_);
        }
      }
      const Segment& segment = *part.segment;
      const HeaderEntry& entry = stream.entry(segment.slot);
      const int size = entry.type->bytes();
      std::byte* whole = part.data;
      if (part.own.count < segment.range.count) {
        whole = joined_.with_room_for(window_bytes_);
        part.offer->block.copy(Direction::unpack, segment.range, whole, part.data, size);
      }
      if (&part == &parts.back() || (&part + 1)->segment != &segment)
        output.append(entry, segment.range.first * size, whole, segment.range.count * size);
    }
  }

  Participants& ranks_;
  std::int64_t window_bytes_;
  std::vector<Stream> streams_;
  int own_file_ = -1;
  std::vector<Offer> to_receive_;
  std::optional<FileOutput> output_;
  GrowingBuffer outbox_, inbox_, spare_, joined_;
};

}  // namespace shardwise::detail
