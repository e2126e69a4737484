// CUDA's headers include crt/host_defines.h, which comes with its compiler and not with the wheels
// that PyTorch installs. This one is found only if that one is missing. In host code on Linux, the
// markers that they use mean nothing, but for alignment.
#pragma once

#define CUDARTAPI
#define CUDARTAPI_CDECL
#define __host__
#define __device__
#define __cudart_builtin__
#define __device_builtin__
#define __device_builtin_surface_type__
#define __device_builtin_texture_type__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
