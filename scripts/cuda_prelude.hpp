// Lets clang-tidy read CUDA sources with the toolkit's own headers, which clang's usual wrapper is too old for.
// scripts/tidy.sh includes it first, as nvcc includes cuda_runtime.h.
#pragma once
#pragma clang system_header

// The toolkit's limit on clang's version is for nvcc's host compiler.
#define __NV_NO_HOST_COMPILER_CHECK 1

#include <cstddef>

// Clang's versions of some standard headers use these before the toolkit defines them.
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))

// Clang's own <new> needs malloc on both sides.
#pragma clang force_cuda_host_device begin
#include <stdlib.h>
#pragma clang force_cuda_host_device end
// xxHash includes the SSE headers, whose <mm_malloc.h> would declare one of those functions again for the host alone.
#define __MM_MALLOC_H
#include <exception>
#include <iterator>
#include <limits>
#include <new>

// Device code may call these, as it may under nvcc.
#pragma clang force_cuda_host_device begin
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <cmath>
#include <cstring>
#pragma clang force_cuda_host_device end

// The C library has taken the names of these intrinsics.
#define __sinf cuda__sinf
#define __cosf cuda__cosf
#define __tanf cuda__tanf
#define __tanhf cuda__tanhf
#define __sincosf cuda__sincosf
#define __expf cuda__expf
#define __exp10f cuda__exp10f
#define __log2f cuda__log2f
#define __log10f cuda__log10f
#define __logf cuda__logf
#define __powf cuda__powf

#define __CUDACC__
// This header declares the C library again, in a way that only nvcc accepts.
#define __COMMON_FUNCTIONS_H__
// It would also have declared these.
__device__ int min(int, int), max(int, int);
__device__ unsigned min(unsigned, unsigned), max(unsigned, unsigned);
__device__ long min(long, long), max(long, long);
__device__ unsigned long min(unsigned long, unsigned long), max(unsigned long, unsigned long);
__device__ long long min(long long, long long), max(long long, long long);
__device__ unsigned long long min(unsigned long long, unsigned long long), max(unsigned long long, unsigned long long);
__device__ float min(float, float), max(float, float), rsqrtf(float);
__device__ double min(double, double), max(double, double), rsqrt(double);

#include <cuda_runtime.h>
#include <device_launch_parameters.h>
// libstdc++ uses this word as the name of an attribute. To clang it is a keyword already.
#undef __noinline__
// Clang spells this attribute differently, and its absence changes nothing for clang-tidy.
#undef __grid_constant__
#define __grid_constant__
