/// \file
/// The interface for trainers in C11, or in C++ before C++20.
///
/// One C++20 file of the program includes c_implementation.hpp, which the CMake target `shardwise::c` does for you.
/// Define `SHARDWISE_WITH_MPI`, `SHARDWISE_WITH_GLOO`, `SHARDWISE_WITH_NCCL` and `SHARDWISE_WITH_CHECKPOINT` for the
/// parts that you use, both for that file and for your own. The CUDA calls exist if nvcc compiles that file.
///
/// A collective call must be made by all ranks of its mesh. A null pointer to options means the defaults, and a null
/// pointer to a result means that the result is not wanted. Handles may be destroyed in any order, and destroying a
/// null handle does nothing. Names and descriptions are copied, but the memory of a tensor is only borrowed.
#pragma once

// NOLINTBEGIN(modernize-deprecated-headers, performance-enum-size): this is C
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "version.h"

#if defined(SHARDWISE_WITH_MPI)
#include <mpi.h>
#endif

/// Makes the compiler warn if a status is ignored.
#define SHARDWISE_CHECKED __attribute__((warn_unused_result))

struct CUstream_st;
struct ncclComm;

#if defined(__cplusplus)
extern "C" {
#endif

/// What each call that can fail returns.
typedef enum shardwise_status {
  SHARDWISE_OK = 0,        ///< The call succeeded.
  SHARDWISE_ERROR,         ///< The input was bad. Nothing was written, and the mesh can still be used.
  SHARDWISE_MESH_FAILURE,  ///< A peer died, time ran out, or the device failed. The mesh refuses all further calls.
} shardwise_status;

/// Returns why this thread's latest failed call failed. The text lasts until another call fails on this thread.
const char* shardwise_last_error(void);

// Back ends

/// Moves bytes between ranks, either in host memory or in GPU memory.
typedef struct shardwise_backend shardwise_backend;

/// Makes the host back end of a program that has one rank.
SHARDWISE_CHECKED shardwise_status shardwise_backend_solo(shardwise_backend** backend);

#if defined(SHARDWISE_WITH_MPI)
/// Makes a host back end over the trainer's MPI communicator. A wait for a peer fails after `timeout_ms` milliseconds,
/// or after ten minutes if that is 0. Collective over the communicator.
SHARDWISE_CHECKED shardwise_status shardwise_backend_mpi(MPI_Comm communicator, int64_t timeout_ms,
                                                         shardwise_backend** backend);
#endif

#if defined(SHARDWISE_WITH_GLOO)
/// Makes a host back end that connects, through Gloo, the ranks that mpirun, torchrun or srun started. `timeout_ms` is
/// as for MPI. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_backend_gloo_from_launcher(int64_t timeout_ms,
                                                                        shardwise_backend** backend);
#endif

#if defined(SHARDWISE_WITH_NCCL)
/// Makes a CUDA back end over the trainer's `ncclComm_t` and `cudaStream_t`, which must outlive it and its meshes.
/// `timeout_ms` is as for MPI. After `SHARDWISE_MESH_FAILURE` the communicator has been aborted, and the trainer must
/// neither use nor destroy it.
SHARDWISE_CHECKED shardwise_status shardwise_backend_nccl(struct ncclComm* communicator, struct CUstream_st* stream,
                                                          int64_t timeout_ms, shardwise_backend** backend);
#endif

/// Bytes in host memory that are sent to another rank, or received from it.
typedef struct shardwise_message {
  int peer;      ///< The other rank.
  void* data;    ///< The first byte.
  size_t bytes;  ///< How many bytes there are, which is never 0.
} shardwise_message;

/// Starts all the sends and receives at once, and returns 0 when they are done. Messages between two ranks match in
/// order. It returns another number if a peer is lost or time runs out, which ends the mesh.
typedef int (*shardwise_exchange)(void* context, const shardwise_message* sends, size_t send_count,
                                  const shardwise_message* receives, size_t receive_count);

/// Makes a host back end over the trainer's own transport. This process is `rank` of `size` ranks. `exchange` is given
/// `context`, and is called only by the thread that calls the library.
SHARDWISE_CHECKED shardwise_status shardwise_backend_custom(int rank, int size, shardwise_exchange exchange,
                                                            void* context, shardwise_backend** backend);

/// Frees the handle. A mesh that was made from it keeps working.
void shardwise_backend_destroy(shardwise_backend* backend);

// Meshes

/// Ranks that are arranged along named axes.
typedef struct shardwise_mesh shardwise_mesh;

/// One axis of a mesh.
typedef struct shardwise_axis {
  const char* name;  ///< What placements call it, such as "dp".
  int64_t extent;    ///< How many ranks lie along it.
  bool is_stages;    ///< Whether it is a pipeline axis, whose stages hold different tensors.
} shardwise_axis;

/// Arranges the ranks along 1 to 8 axes, of which the last varies fastest. The extents must multiply to the number of
/// ranks. Either `host` or `cuda` may be null. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_mesh_create(const shardwise_axis* axes, size_t axis_count,
                                                         const shardwise_backend* host, const shardwise_backend* cuda,
                                                         shardwise_mesh** mesh);

/// Gives this rank's coordinate along the named axis.
SHARDWISE_CHECKED shardwise_status shardwise_mesh_coord(const shardwise_mesh* mesh, const char* axis, int* coord);

/// Makes large passes over host memory use this many threads. 0 restores the default, which is this rank's share of the
/// host's cores.
SHARDWISE_CHECKED shardwise_status shardwise_mesh_set_threads(shardwise_mesh* mesh, int threads);

/// Frees the handle. The objects that were made from it keep working.
void shardwise_mesh_destroy(shardwise_mesh* mesh);

// Tensors

/// An element type.
typedef enum shardwise_dtype {
  SHARDWISE_NO_DTYPE = 0,  ///< The type was left out, which a tensor may not do.
  SHARDWISE_F32,           ///< `float`
  SHARDWISE_BF16,          ///< bfloat16
  SHARDWISE_F16,           ///< IEEE half precision
  SHARDWISE_F64,           ///< `double`
} shardwise_dtype;

/// What the ranks along one axis hold of a tensor.
typedef enum shardwise_placement_kind {
  SHARDWISE_NO_PLACEMENT = 0,  ///< The kind was left out, which is an error.
  SHARDWISE_SHARD,             ///< Each of k ranks holds up to ceil(n / k) of the n indices of one dimension.
  SHARDWISE_REPLICATE,         ///< All ranks hold the same values. That is also so along any axis that is not named.
  SHARDWISE_PARTIAL,           ///< The tensor is a reduction of the ranks' values, which has not been taken yet.
  SHARDWISE_RAGGED,            ///< The ranks hold different elements, in any amounts.
  SHARDWISE_TIED,              ///< On a pipeline axis, the stages that the tensor lists hold the same values.
} shardwise_placement_kind;

/// The reduction that a partial tensor is waiting for.
typedef enum shardwise_reduction {
  SHARDWISE_SUM = 0,  ///< The sum over the ranks.
  SHARDWISE_AVG,      ///< The sum, divided by the number of ranks.
  SHARDWISE_MAX,      ///< The largest value.
  SHARDWISE_MIN,      ///< The smallest value.
} shardwise_reduction;

/// How a tensor lies along one axis of the mesh.
typedef struct shardwise_placement {
  shardwise_placement_kind kind;  ///< What the ranks hold.
  const char* axis;               ///< The name of the axis.
  int dim;                        ///< For a shard, the dimension that is split.
  shardwise_reduction op;         ///< For a partial tensor, its reduction.
} shardwise_placement;

/// Describes this rank's block of a tensor. With only `data`, `count` and `dtype` set, it is a flat tensor in host
/// memory that is the same on all ranks.
typedef struct shardwise_tensor {
  void* data;                             ///< The block's first element.
  size_t count;                           ///< How many elements the buffer has. 0 needs a `shape`, or null `data`.
  shardwise_dtype dtype;                  ///< The type of the elements.
  bool on_cuda;                           ///< Whether the GPU is to work on the buffer.
  struct CUstream_st* stream;             ///< On CUDA, the stream on which the trainer uses the buffer.
  const int64_t* shape;                   ///< The whole tensor's extents. A sharded tensor needs them.
  size_t dims;                            ///< The length of `shape`, and of `strides`.
  const shardwise_placement* placements;  ///< One for each axis along which it is not replicated.
  size_t placement_count;                 ///< The length of `placements`.
  const int64_t* strides;                 ///< The block's strides in elements. If null, it is row-major and dense.
  bool padded;                            ///< Whether the buffer may be longer than the block.
  const int* stages;                      ///< For a tied tensor, the stages that hold a copy.
  size_t stage_count;                     ///< The length of `stages`.
  int64_t offset;  ///< For a ragged tensor in a checkpoint, where this rank's part starts along the first dimension.
  int64_t total;   ///< With `offset`, the whole extent of that dimension. If both are 0, they are not given.
} shardwise_tensor;

// The norm and the clip

/// A set of named gradients, which is checked once and used in each step.
typedef struct shardwise_grads shardwise_grads;

/// How the norm is taken. All zeros mean the defaults. To change one option, start from `shardwise_norm_defaults()`.
typedef struct shardwise_norm_options {
  double p;               ///< The norm's order, which is above 0 and may be infinite. The default is 2.
  double eps;             ///< The scale is min(1, max_norm / (norm + eps)). The default is 1e-6.
  double loss_scale;      ///< What the loss was multiplied by, which is divided out. The default is 1.
  bool no_replica_check;  ///< Whether to leave out the check that replicated tensors are the same on all ranks.
} shardwise_norm_options;

/// What a clip found. It is the same on all ranks.
typedef struct shardwise_clip_result {
  float norm;    ///< The norm before clipping, with the loss scale divided out.
  double scale;  ///< What the gradients were, or are to be, multiplied by. It is 1 if they are not finite.
  bool finite;   ///< False if any element on any rank is NaN or infinite. Skip the optimizer's step then.
} shardwise_clip_result;

/// Returns the default options of the norm.
shardwise_norm_options shardwise_norm_defaults(void);

/// Makes an empty set of gradients on a mesh. It does not communicate.
SHARDWISE_CHECKED shardwise_status shardwise_grads_create(const shardwise_mesh* mesh, shardwise_grads** grads);

/// Adds a gradient, whose buffer must stay where it is while the set is used. It does not communicate, so a bad
/// description is reported on all ranks by the next norm or clip.
SHARDWISE_CHECKED shardwise_status shardwise_grads_add(shardwise_grads* grads, const char* name,
                                                       shardwise_tensor gradient);

/// Gives the norm of all the gradients on all ranks, with each element counted once. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_grad_norm(shardwise_grads* grads, const shardwise_norm_options* options,
                                                       float* norm);

/// Multiplies the gradients by min(1, max_norm / (norm + eps)). If they are not finite, it writes nothing. As in a
/// step, a `max_norm` of 0 means no limit. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_clip_grad_norm(shardwise_grads* grads, double max_norm,
                                                            const shardwise_norm_options* options,
                                                            shardwise_clip_result* result);

/// Gives the result of `shardwise_clip_grad_norm` but writes no gradient, for an optimizer that takes a scale.
/// Collective.
SHARDWISE_CHECKED shardwise_status shardwise_clip_scale(shardwise_grads* grads, double max_norm,
                                                        const shardwise_norm_options* options,
                                                        shardwise_clip_result* result);

/// Enqueues `shardwise_clip_grad_norm` on the GPU, and does not wait. After a first call, it can be captured in a CUDA
/// graph. Collective. An error suppresses the write on all ranks, and is reported by `shardwise_grads_wait`.
SHARDWISE_CHECKED shardwise_status shardwise_clip_grad_norm_async(shardwise_grads* grads, double max_norm,
                                                                  const shardwise_norm_options* options);

/// Enqueues `shardwise_clip_scale` in the same way. `*device_scale` is set to a float in GPU memory, which later
/// kernels on the stream can read. That float is 0 if the step must be skipped.
SHARDWISE_CHECKED shardwise_status shardwise_clip_scale_async(shardwise_grads* grads, double max_norm,
                                                              const shardwise_norm_options* options,
                                                              const float** device_scale);

/// Waits for the set's latest asynchronous clip, and gives its result. It reports the first error since the last wait.
SHARDWISE_CHECKED shardwise_status shardwise_grads_wait(shardwise_grads* grads, shardwise_clip_result* result);

/// Frees the set, but not its gradients. Destroy any CUDA graph that uses it first.
void shardwise_grads_destroy(shardwise_grads* grads);

// The data-parallel step

/// An optimizer that sums the ranks' gradients, clips them, updates the weights, and refreshes them on all ranks. Each
/// rank keeps only its own part of the optimizer's state.
typedef struct shardwise_parallel shardwise_parallel;

/// An optimizer's update rule.
typedef enum shardwise_rule {
  SHARDWISE_NO_RULE = 0,  ///< The options did not start from the defaults, which is an error.
  SHARDWISE_ADAMW,        ///< The rule of `torch.optim.AdamW`.
  SHARDWISE_SGD,          ///< The rule of `torch.optim.SGD`.
} shardwise_rule;

/// The options of one group of parameters. Start from `shardwise_adamw_defaults()` or `shardwise_sgd_defaults()`, and
/// leave the other rule's options at 0.
typedef struct shardwise_group_options {
  shardwise_rule rule;       ///< The update rule, which is the same for all groups of one optimizer.
  double lr;                 ///< The learning rate. The default is 1e-3.
  double weight_decay;       ///< The default is 1e-2 for AdamW, and 0 for SGD.
  double beta1;              ///< For AdamW, the decay of the first moment. The default is 0.9.
  double beta2;              ///< For AdamW, the decay of the second moment. The default is 0.999.
  double eps;                ///< For AdamW, what is added to the denominator. The default is 1e-8.
  double momentum;           ///< For SGD. The default is 0. Set it before adding the group's parameters.
  double dampening;          ///< For SGD. The default is 0.
  bool nesterov;             ///< For SGD, whether the momentum is Nesterov's. The default is false.
  bool stochastic_rounding;  ///< How 16-bit weights without masters are rounded. The default is true.
  uint64_t rounding_seed;    ///< The seed of that rounding. The default is 0.
} shardwise_group_options;

/// How the gradients are summed, and where the state is kept. All zeros are the defaults, apart from the axes.
typedef struct shardwise_parallel_options {
  const char* const* axes;        ///< The names of the axes that the gradients are summed along.
  size_t axis_count;              ///< The length of `axes`, which is at least 1.
  bool averages;                  ///< Whether each sum is divided by the number of ranks along those axes.
  const char* const* state_axes;  ///< Those of the axes that the state is split along. If null, it is all of them.
  size_t state_axis_count;        ///< The length of `state_axes`.
  size_t bucket_bytes;            ///< The size of the buckets that `shardwise_parallel_ready` starts. 0 means 25 MB.
  bool offload;                   ///< Whether the state of CUDA parameters is kept in pinned host memory.
  bool no_master_weights;         ///< Whether 16-bit weights do without f32 masters.
  bool native_reductions;         ///< Whether the back end does the sums, in an order that depends on the ranks.
} shardwise_parallel_options;

/// Names one parameter of a `shardwise_parallel`. Only the library reads its members.
typedef struct shardwise_parameter {
  uint64_t owner;  ///< Which optimizer it belongs to.
  int index;       ///< Its place in that optimizer.
} shardwise_parameter;

/// The options of one step. All zeros are the defaults.
typedef struct shardwise_step_options {
  double max_norm;              ///< The limit that the gradients are clipped to. 0 means no limit.
  double skip_above;            ///< The step is skipped if the norm is above this. 0 means no limit.
  shardwise_norm_options norm;  ///< How the norm is taken.
} shardwise_step_options;

/// What a step did.
typedef struct shardwise_step_result {
  shardwise_clip_result clip;  ///< The norm of the summed gradients, and the scale that was applied.
  bool skipped;                ///< Whether the weights and the state were left unchanged.
  bool saturated;              ///< Whether one of this rank's weights was stored as its type's largest finite value.
} shardwise_step_result;

/// Returns the default options of AdamW.
shardwise_group_options shardwise_adamw_defaults(void);

/// Returns the default options of SGD.
shardwise_group_options shardwise_sgd_defaults(void);

/// Makes a data-parallel optimizer with no parameters. `group` has the options of group 0. It does not communicate.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_create(const shardwise_mesh* mesh, shardwise_group_options group,
                                                             shardwise_parallel_options options,
                                                             shardwise_parallel** parallel);

/// Adds a group of parameters with options of its own, and gives its index.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_add_group(shardwise_parallel* parallel,
                                                                shardwise_group_options options, int* group);

/// Replaces a group's options for the steps that follow, as a schedule of learning rates does.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_set_group(shardwise_parallel* parallel, int group,
                                                                shardwise_group_options options);

/// Adds a parameter to a group, and gives its handle. Both tensors are whole along the data-parallel axes, and `name`
/// is the parameter's name in checkpoints. Add parameters in the order of the forward pass. It does not communicate, so
/// a bad description is reported on all ranks by the end of the next round.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_add(shardwise_parallel* parallel, const char* name,
                                                          shardwise_tensor weights, shardwise_tensor gradient,
                                                          int group, shardwise_parameter* parameter);

/// Says that this gradient is finished for this round, so that its sum may start while the backward pass goes on. It is
/// optional, never waits, and may be called from any thread. The end of the round reports misuse.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_ready(shardwise_parallel* parallel,
                                                            shardwise_parameter parameter);

/// Says that this rank has no gradient for the parameter in this round. The step leaves the parameter unchanged only if
/// all ranks say so in every round.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_sit_out(shardwise_parallel* parallel,
                                                              shardwise_parameter parameter);

/// Ends a backward pass that is not the step's last. It adds the gradients to the sums, and zeroes their buffers.
/// Collective over the ranks of one stage.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_accumulate(shardwise_parallel* parallel);

/// Drops all of this step's gradients, and zeroes their buffers. Collective over the ranks of one stage.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_discard(shardwise_parallel* parallel);

/// Ends the last backward pass, clips, updates, refreshes the weights on all ranks, and zeroes the gradient buffers.
/// Collective. After `SHARDWISE_ERROR` the weights are unchanged, and the gradients are kept for the next call.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_step(shardwise_parallel* parallel,
                                                           const shardwise_step_options* options,
                                                           shardwise_step_result* result);

/// Enqueues `shardwise_parallel_step` on the GPU. Only the first step waits, and later ones can be captured in a CUDA
/// graph. Collective. An error suppresses the step on all ranks, and is reported by `shardwise_parallel_wait`.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_step_async(shardwise_parallel* parallel,
                                                                 const shardwise_step_options* options);

/// Enqueues a copy of the groups' options to the GPU, for the replays of a CUDA graph that are launched after it.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_publish_options(shardwise_parallel* parallel);

/// Waits for the latest asynchronous step or replay, and gives its result. It reports the first error since the last
/// wait.
SHARDWISE_CHECKED shardwise_status shardwise_parallel_wait(shardwise_parallel* parallel, shardwise_step_result* result);

/// Frees the optimizer and its state, but not the trainer's tensors. Destroy any CUDA graph that uses it first.
void shardwise_parallel_destroy(shardwise_parallel* parallel);

// Checkpoints

#if defined(SHARDWISE_WITH_CHECKPOINT)

/// Lists what a checkpoint holds, by name.
typedef struct shardwise_state shardwise_state;

/// A save that is running in the background.
typedef struct shardwise_pending_save shardwise_pending_save;

/// How a checkpoint is written. All zeros are the defaults.
typedef struct shardwise_save_options {
  shardwise_dtype cast;    ///< If not 0, the type that the tensors are stored in.
  bool replace;            ///< Whether to overwrite a checkpoint that has names which the new one lacks.
  int64_t max_file_bytes;  ///< The most data in one file. 0 means 2 GiB, or 1/256 of all data if that is more.
} shardwise_save_options;

/// How a checkpoint is read. All zeros are the defaults, under which any mismatch is an error.
typedef struct shardwise_load_options {
  bool cast;          ///< Whether to convert tensors that the checkpoint has in another floating-point type.
  bool ignore_extra;  ///< Whether to pass over what the checkpoint has and the state lacks.
  bool keep_missing;  ///< Whether to leave as it is what the state has and the checkpoint lacks.
} shardwise_load_options;

/// Makes an empty state on a mesh. It does not communicate.
SHARDWISE_CHECKED shardwise_status shardwise_state_create(const shardwise_mesh* mesh, shardwise_state** state);

/// Adds an optimizer's weights, its state and its count of steps, with those of any parameter that it gets later. The
/// optimizer's own handle must exist whenever the state is saved or loaded.
SHARDWISE_CHECKED shardwise_status shardwise_state_add_parallel(shardwise_state* state,
                                                                const shardwise_parallel* parallel);

/// Adds one of the trainer's own tensors. It fails if the name is taken. A bad description is reported on all ranks by
/// the next save or load.
SHARDWISE_CHECKED shardwise_status shardwise_state_add_tensor(shardwise_state* state, const char* name,
                                                              shardwise_tensor tensor);

/// Adds a small value in host memory that is the same on all ranks, such as the trainer's step or the state of its
/// random numbers. It fails if the name is taken.
SHARDWISE_CHECKED shardwise_status shardwise_state_add_bytes(shardwise_state* state, const char* name, void* data,
                                                             size_t bytes);

/// Writes the state to the folder `path` as whole tensors in safetensors files, and returns once it is on the disk.
/// After a crash at any moment, the folder holds either the old checkpoint or the new one. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_save(const shardwise_state* state, const char* path,
                                                  const shardwise_save_options* options);

/// Copies this rank's part of the state, and then saves that copy in the background. Pass `pending` to
/// `shardwise_save_wait` before you reuse it. Collective.
SHARDWISE_CHECKED shardwise_status shardwise_save_async(const shardwise_state* state, const char* path,
                                                        const shardwise_save_options* options,
                                                        shardwise_pending_save** pending);

/// Waits until the checkpoint in `*pending` is on the disk, and reports any error. It frees the handle and sets it to
/// null, and returns at once if it is null already.
SHARDWISE_CHECKED shardwise_status shardwise_save_wait(shardwise_pending_save** pending);

/// Fills the state from the checkpoint at `path`, whatever layout and number of ranks saved it. Collective. After
/// `SHARDWISE_ERROR` the state is unchanged.
SHARDWISE_CHECKED shardwise_status shardwise_load(const shardwise_state* state, const char* path,
                                                  const shardwise_load_options* options);

/// Frees the list, but nothing that was added to it.
void shardwise_state_destroy(shardwise_state* state);

#endif

#if defined(__cplusplus)
}

#if defined(SHARDWISE_WITH_GLOO)
#include <memory>

namespace gloo {
class Context;
}

/// Makes a host back end over the trainer's connected Gloo context. It exists only in C++. `timeout_ms` is as for MPI.
/// Ranks must wrap a context in the same order.
SHARDWISE_CHECKED shardwise_status shardwise_backend_gloo(const std::shared_ptr<gloo::Context>& context,
                                                          int64_t timeout_ms, shardwise_backend** backend);
#endif
#endif
// NOLINTEND(modernize-deprecated-headers, performance-enum-size)
