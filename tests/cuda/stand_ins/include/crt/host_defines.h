/* The runtime's headers include this file, which NVIDIA ships with its compiler and not with them.
 * These are the few macros that they need from it when the compiler is a plain C compiler. */
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
