// The native kernels. compiling.py builds this file once for each instruction set.
#include "direct.h"
#include "resample.h"
#include "winograd.h"

EXPORT const long lanes = LANES, rows = ROWS, panel = PANEL;

// Numbers under 1e-38 count as zero: trained weights can hold them, and some processors crawl on
// them.
enum { FLUSH_DENORMALS = 0x8040 };

// Each thread of a job calls the kernel once, and gets scratch of its own.
#define KERNEL(name, Job)                                                           \
  EXPORT void name(Job *job) {                                                      \
    const unsigned mode = __builtin_ia32_stmxcsr();                                 \
    __builtin_ia32_ldmxcsr(mode | FLUSH_DENORMALS);                                 \
    long thread = __atomic_fetch_add(&job->layer.next_thread, 1, __ATOMIC_RELAXED); \
    run_##name(job, job->layer.scratch + thread * job->layer.scratch_each);         \
    __builtin_ia32_ldmxcsr(mode);                                                   \
    __builtin_ia32_sfence(); /* for what was written past the cache */              \
  }

KERNEL(direct, Direct)
KERNEL(resample, Resample)
KERNEL(winograd, Winograd)
