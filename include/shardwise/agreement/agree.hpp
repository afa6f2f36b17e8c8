// The one exchange with which every collective call begins.
#pragma once

#include "../comm/fold.hpp"
#include "disagreement.hpp"
#include "plans_in_flight.hpp"
#include "reduced_buffers.hpp"

namespace shardwise::detail {

/// This rank's part of the record. An asynchronous call exchanges it on the device.
inline Agreement agreement_for(const CallDescription& call) {
  Agreement agreement{.call = call.signature.hash()};
  agreement.set(Agreement::local_problem, !call.problems.empty());
  if (!call.problems.empty()) return agreement;
  agreement.lists = call.tensors.sharings.balance() + balance_of(call.shared);
  return agreement;
}

/// Adds the mesh's settings, which all ranks must share. A call over all stages is also the first to learn whether one
/// of them alone has failed, and perhaps skipped a batch.
inline void add_mesh_to(Signature& signature, MeshState& mesh, bool spans_stages) {
  signature.add({"scratch limit", mesh.scratch_limit});
  if (mesh.reductions == Reductions::native) signature.add({"native reductions", true});
  if (mesh.outer_axes != 0) signature.add({"axes outside the submesh", mesh.outer_axes});
  if (spans_stages && !mesh.is_within_one_stage && std::exchange(mesh.root().stage_failed, false))
    signature.add({"an earlier call failed on this stage", true});
}

/// Where a call looks up its `Partial` tensors. Either member may be null.
struct PartialCheck {
  ReducedBuffers* reduced = nullptr;
  CudaChannel* cuda = nullptr;  // if the call may wait for the GPU
};

/// Collective. Folds the ranks' records, whose measurements `add(total, next)` joins. If the ranks disagree, it
/// throws the same `Error` on all of them. A null channel is one rank alone.
template <class Add>
void agree_on(const CallDescription& call, Channel* channel, Record& record, PartialCheck partials, Add add) {
  if (partials.reduced != nullptr && call.problems.empty())
    record.agreement.set(Agreement::may_be_reduced_already,
                         partials.reduced->any_unchanged(call.tensors, partials.cuda));
  if (channel == nullptr) record.agreement.lists = 0;  // a set knows of ranks that this call does not involve
  fold(channel, record, [&add](Record& total, const Record& next) {
    total.agreement.add(next.agreement);
    add(total.measurement, next.measurement);
  });
  if (record.agreement.fault() != Fault::none) fail_disagreement(channel, record.agreement.fault(), call);
  if (channel != nullptr && partials.reduced != nullptr && record.agreement.has(Agreement::may_be_reduced_already))
    partials.reduced->refuse_unchanged(*channel, call.tensors, call.signature.operation());
}

}  // namespace shardwise::detail
