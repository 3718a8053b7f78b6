/* Stands in for as much of CUDA's runtime and driver as Triton calls. It runs no kernels.
 *
 * A GPU's memory is a memory file, which another process maps through /proc, as by CUDA IPC.
 * STAND_IN_GPUS lists each GPU's free memory in MiB, as in "4096,0".
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { MOST_GPUS = 8, MOST_BLOCKS = 1024 };

typedef struct { char *start; size_t size; int file; } Block;
typedef union { char bytes[64]; struct { int process, file; size_t size; }; } IpcHandle;

static Block blocks[MOST_BLOCKS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current;

static int numbers_in(const char *text, long *numbers) {
  int count = 0;
  for (char *end; text && *text && count < MOST_GPUS; text = end + (*end == ',')) {
    numbers[count] = strtol(text, &end, 10);
    if (end == text) break;
    count++;
  }
  return count;
}

/* The free MiB of each GPU that CUDA_VISIBLE_DEVICES leaves, and how many those are. */
static int visible(long *free_mib) {
  long all[MOST_GPUS], shown[MOST_GPUS];
  const char *variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return numbers_in(getenv("STAND_IN_GPUS"), free_mib);
  int present = numbers_in(getenv("STAND_IN_GPUS"), all), wanted = numbers_in(variable, shown), n = 0;
  for (; n < wanted && shown[n] >= 0 && shown[n] < present; n++) free_mib[n] = all[shown[n]];
  return n;
}

static int map(int file, size_t size, void **start) {
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (*start == MAP_FAILED) return INVALID_VALUE;
  pthread_mutex_lock(&lock);
  Block *slot = blocks;
  while (slot->start) slot++;
  *slot = (Block){*start, size, file};
  pthread_mutex_unlock(&lock);
  return OK;
}

static Block *holder_of(const void *address) {
  for (Block *b = blocks; b < blocks + MOST_BLOCKS; b++)
    if (b->start && b->start <= (char *)address && (char *)address < b->start + b->size) return b;
  return NULL;
}

int cudaGetDeviceCount(int *count) {
  long free_mib[MOST_GPUS];
  return (*count = visible(free_mib)) ? OK : NO_DEVICE;
}

int cudaSetDevice(int device) {
  long free_mib[MOST_GPUS];
  if (device < 0 || device >= visible(free_mib)) return INVALID_DEVICE;
  current = device;
  return OK;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  long free_mib[MOST_GPUS];
  if (current >= visible(free_mib)) return NO_DEVICE;
  *free = (size_t)free_mib[current] << 20, *total = (size_t)16 << 30;
  return OK;
}

int cudaGetDeviceProperties_v2(char *properties, int device) {
  enum { SIZE = 1032, TOTAL_MEMORY = 288, MAJOR_CAPABILITY = 360 }; /* of CUDA 12's cudaDeviceProp */
  memset(properties, 0, SIZE);
  sprintf(properties, "stand-in %d", device);
  *(size_t *)(properties + TOTAL_MEMORY) = (size_t)16 << 30;
  *(int *)(properties + MAJOR_CAPABILITY) = 8;
  return OK;
}

int cudaMalloc(void **start, size_t size) {
  size_t free, total;
  if (cudaMemGetInfo(&free, &total) || size > free) return NO_MEMORY;
  int file = memfd_create("gpu", MFD_CLOEXEC);
  return ftruncate(file, size) ? NO_MEMORY : map(file, size, start);
}

int cudaFree(void *start) {
  pthread_mutex_lock(&lock);
  Block *block = holder_of(start);
  if (block) munmap(block->start, block->size), close(block->file), block->start = NULL;
  pthread_mutex_unlock(&lock);
  return block || !start ? OK : INVALID_VALUE;
}

int cudaIpcGetMemHandle(IpcHandle *handle, void *address) {
  Block *block = holder_of(address);
  if (!block) return INVALID_VALUE;
  *handle = (IpcHandle){.process = getpid(), .file = block->file, .size = block->size};
  return OK;
}

int cudaIpcOpenMemHandle(void **start, IpcHandle handle, unsigned flags) {
  char path[64];
  sprintf(path, "/proc/%d/fd/%d", handle.process, handle.file);
  return map(open(path, O_RDWR | O_CLOEXEC), handle.size, start);
}

/* Triton asks only where an allocation starts. torch's tensors here lie in ordinary memory. */
int cuPointerGetAttribute(void **start, int attribute, void *address) {
  Block *block = holder_of(address);
  *start = block ? block->start : address;
  return OK;
}

int cudaIpcCloseMemHandle(void *start) { return cudaFree(start); }
int cudaGetDevice(int *device) { return *device = current, OK; }
int cudaHostAlloc(void **start, size_t size, unsigned flags) { return *start = calloc(1, size), OK; }
int cudaFreeHost(void *start) { return free(start), OK; }

/* Every copy is done at once, so a stream has nothing to do. Triton's variants all start alike. */
int cudaMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), OK; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaStreamCreate(void **stream) { return *stream = &lock, OK; }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamGetFlags(void *stream, unsigned *flags) { return *flags = 0, OK; }
int cudaStreamSynchronize(void) { return OK; }
int cudaStreamDestroy(void) { return OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = *most = 0, OK; }
int cudaDeviceCanAccessPeer(int *can) { return *can = 0, OK; }
int cudaGetLastError(void) { return OK; }

int cuInit(void) { return OK; }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuGetErrorString(int error, const char **text) { return *text = "the stand-in failed", OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, OK; }
