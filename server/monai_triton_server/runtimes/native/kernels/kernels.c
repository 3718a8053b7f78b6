// The native kernels. compiling.py builds this file once for each instruction set.
#include "direct.h"
#include "resample.h"
#include "winograd.h"

EXPORT const long lanes = LANES, rows = ROWS, panel = PANEL;
