// The one translation unit. The compiler is given HEADER, KERNEL (a struct in it), the NAME that profiles show, and
// the size of the parameters as Python packs them.
#include HEADER

using Kernel = KERNEL;
static_assert(sizeof(Kernel::Params) == PARAMS_BYTES, "Python and CUDA disagree on this kernel's parameters");

extern "C" __global__ void __launch_bounds__(Kernel::THREADS, Kernel::BLOCKS_PER_SM)
    NAME(const __grid_constant__ Kernel::Params params) {
  Kernel::run(params);
}
