// See host_defines.h. CUDA's own file checks the host compiler for nvcc, which is not used here.
#pragma once
