// A CUDA runtime and driver with no GPU behind them. PyTorch's own CUDA code runs on it, and no kernel does.
//
// It models what the host can observe: contexts, forks, memory, and the rules of graph capture. Whatever is
// not defined here is a stub that succeeds (see build.py). docs/development.md says what that can show.

#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define TRY(call)                    \
  do {                               \
    cudaError_t failure = (call);    \
    if (failure) return failure;     \
  } while (0)

enum { MOST_GPUS = 8, PAGE = 4096, SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 163 << 10 };
enum { CUDA_VERSION_HERE = 13000, OLD_CUDA_VERSION = 12040, MULTIPROCESSORS = 108, REGISTERS = 1 << 16 };

// ---- Settings, errors and the log

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

static size_t capacity(void) { return (size_t)setting("NULL_GPU_MIB", 40 << 10) << 20; }

// One line for each event: the process, what happened, and a detail.
static void note(const char *event, const char *detail) {
  const char *path = getenv("NULL_GPU_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (!log) return;
  fprintf(log, "%d %s %s\n", getpid(), event, detail);
  fclose(log);
}

static __thread cudaError_t last_error;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "unknown error";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

int cuGetErrorString(int error, const char **text) {
  *text = cudaGetErrorString(error);
  return 0;
}

// Streams, events, graphs and modules are all numbers that nothing looks up.
static cudaError_t make_handle(void *handle) {
  static size_t newest = PAGE;
  *(size_t *)handle = __sync_add_and_fetch(&newest, 16);
  return cudaSuccess;
}

// ---- The driver and its contexts

static pid_t driver_owner;
static bool has_context[MOST_GPUS];
static __thread int current_gpu;

// As with the real driver, a fork of a process that has started it can never use it.
static cudaError_t start_driver(void) {
  if (setting("NULL_GPU_OLD_DRIVER", 0)) return fail(cudaErrorInsufficientDriver);
  if (!driver_owner) driver_owner = getpid();
  if (driver_owner == getpid()) return cudaSuccess;
  note("inherited", "a fork called CUDA");
  return fail(cudaErrorInitializationError);
}

// In exclusive mode, a lock file stands for each GPU, and the first process to lock it keeps it.
static cudaError_t enter_context(void) {
  TRY(start_driver());
  if (has_context[current_gpu]) return cudaSuccess;
  char gpu[16], path[PAGE];
  const char *folder = getenv("NULL_GPU_EXCLUSIVE"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  snprintf(gpu, sizeof gpu, "%d", current_gpu + (visible ? atoi(visible) : 0));
  if (folder) {
    snprintf(path, sizeof path, "%s/gpu%s.lock", folder, gpu);
    int lock = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    if (flock(lock, LOCK_EX | LOCK_NB)) return fail(cudaErrorDevicesUnavailable);
  }
  has_context[current_gpu] = true;
  note("context", gpu);
  return cudaSuccess;
}

static cudaError_t make_in_context(void *handle) {
  TRY(enter_context());
  return make_handle(handle);
}

int cuInit(unsigned flags) { return start_driver(); }

cudaError_t cudaGetDeviceCount(int *count) {
  TRY(start_driver());
  *count = setting("NULL_GPU_COUNT", 1);
  return cudaSuccess;
}

// NVML sees the GPUs even where the driver is too old for this CUDA.
int nvmlDeviceGetCount_v2(int *count) {
  *count = setting("NULL_GPU_COUNT", 1);
  return 0;
}

cudaError_t cudaGetDevice(int *gpu) {
  *gpu = current_gpu;
  return start_driver();
}

// Since CUDA 12, this makes the context at once.
cudaError_t cudaSetDevice(int gpu) {
  current_gpu = gpu;
  return enter_context();
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = setting("NULL_GPU_OLD_DRIVER", 0) ? OLD_CUDA_VERSION : CUDA_VERSION_HERE;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = CUDA_VERSION_HERE;
  return cudaSuccess;
}

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuCtxGetDevice(int *device) { return cuDeviceGet(device, current_gpu); }

int cuCtxGetCurrent(void **context) {
  *context = has_context[current_gpu] ? has_context : NULL;
  return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int gpu) {
  TRY(enter_context());
  return cuCtxGetCurrent(context);
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = has_context[gpu];
  return 0;
}

// ---- What the GPU is like: an A100

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  *properties = (struct cudaDeviceProp){
      .name = "Null GPU",
      .uuid = {{1 + gpu}},
      .major = 8,
      .totalGlobalMem = capacity(),
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = SHARED_BYTES,
      .sharedMemPerBlockOptin = MOST_SHARED_BYTES,
      .sharedMemPerMultiprocessor = MOST_SHARED_BYTES,
      .l2CacheSize = 4 << 20,
      .memoryBusWidth = 5120,
  };
  return start_driver();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
  static const int values[cudaDevAttrMax] = {
      [cudaDevAttrComputeCapabilityMajor] = 8,
      [cudaDevAttrMultiProcessorCount] = MULTIPROCESSORS,
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrMaxGridDimX] = 2147483647,
      [cudaDevAttrMaxGridDimY] = 65535,
      [cudaDevAttrMaxGridDimZ] = 65535,
      [cudaDevAttrMaxRegistersPerBlock] = REGISTERS,
      [cudaDevAttrMaxRegistersPerMultiprocessor] = REGISTERS,
      [cudaDevAttrMaxSharedMemoryPerBlock] = SHARED_BYTES,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = MOST_SHARED_BYTES,
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = MOST_SHARED_BYTES,
      [cudaDevAttrClockRate] = 1410000,
      [cudaDevAttrMemoryClockRate] = 1215000,
      [cudaDevAttrGlobalMemoryBusWidth] = 5120,
  };
  *value = attribute < cudaDevAttrMax ? values[attribute] : 0;
  return cudaSuccess;
}

// The driver numbers its attributes as the runtime does.
int cuDeviceGetAttribute(int *value, int attribute, int gpu) { return cudaDeviceGetAttribute(value, attribute, gpu); }

// ---- Streams, events and graph capture

static struct {
  enum cudaStreamCaptureStatus status;
  cudaStream_t stream;
  unsigned long long id;
} capture;

// Read by the tests and the benchmark. A graph's replay is one launch.
long null_gpu_launches, null_gpu_host_waits;

static bool is_captured(cudaStream_t stream) { return capture.status && stream == capture.stream; }

static cudaError_t wait_for_gpu(bool spoils_capture) {
  TRY(enter_context());
  null_gpu_host_waits++;
  if (!spoils_capture) return cudaSuccess;
  capture.status = cudaStreamCaptureStatusInvalidated;
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_gpu(is_captured(stream)); }

cudaError_t cudaDeviceSynchronize(void) { return wait_for_gpu(capture.status); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_gpu(false); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return make_in_context(stream);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return make_in_context(event); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return make_in_context(event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 5;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capture.status = cudaStreamCaptureStatusActive;
  capture.stream = stream;
  capture.id++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  bool is_spoilt = capture.status == cudaStreamCaptureStatusInvalidated;
  capture.status = cudaStreamCaptureStatusNone;
  *graph = NULL;
  note("capture", is_spoilt ? "spoilt" : "whole");
  return is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : make_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = is_captured(stream) ? capture.status : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *node_count) {
  if (id) *id = capture.id;
  if (graph) *graph = (cudaGraph_t)&capture;
  if (node_count) *node_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// PyTorch warns of a graph with no nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags) {
  return make_handle(runnable);
}

// ---- Kernels, which are counted and dropped

static cudaError_t launch(cudaStream_t stream) {
  TRY(enter_context());
  if (is_captured(stream))
    return capture.status == cudaStreamCaptureStatusActive ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
  if (capture.status) note("escaped", "a kernel ran beside a capture, and no replay would repeat it");
  null_gpu_launches++;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) { return launch(stream); }

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return launch(stream);
}

// `kernel<<<...>>>()` compiles to a push of its configuration, a pop, and this.
int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
  return launch(stream);
}

static __thread cudaStream_t pushed_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *stream = pushed_stream;
  return 0;
}

// Triton's and Inductor's kernels, and those that PyTorch compiles as it runs.
int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, cudaStream_t stream) {
  return launch(stream);
}

struct driver_launch {
  unsigned grid[3], block[3], shared;
  cudaStream_t stream;
};

int cuLaunchKernelEx(const struct driver_launch *configuration) { return launch(configuration->stream); }

// cuBLAS launches through a runtime of its own. build.py sends each of its products here.
int null_gpu_product(void) { return launch(capture.status ? capture.stream : NULL); }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024,
                                            .numRegs = 32,
                                            .ptxVersion = 80,
                                            .binaryVersion = 80,
                                            .maxDynamicSharedSizeBytes = SHARED_BYTES};
  return enter_context();
}

int cuFuncGetAttribute(int *value, int attribute, void *kernel) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0;
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  *blocks = 2;
  return cudaSuccess;
}

int cuModuleLoad(void **module) { return make_in_context(module); }

int cuModuleLoadData(void **module) { return make_in_context(module); }

int cuModuleGetFunction(void **kernel) { return make_handle(kernel); }

// ---- Memory is the host's. Pages that no kernel writes are never touched, so 40 GiB costs nothing.

static size_t allocated;

// It stands in a page before its block. Pinned blocks are also linked, so that a pointer can be looked up.
struct header {
  size_t size;
  struct header *next_pinned;
};

static struct header *pinned_blocks;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

static struct header *header_of(void *block) { return (struct header *)((char *)block - PAGE); }

static void *map_block(size_t size) {
  char *pages = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ((struct header *)pages)->size = size;
  return pages + PAGE;
}

static bool is_pinned(const void *pointer) {
  for (struct header *each = pinned_blocks; each; each = each->next_pinned)
    if ((size_t)((char *)pointer - ((char *)each + PAGE)) < each->size) return true;
  return false;
}

// PyTorch caches pinned blocks, so none is ever given back here.
cudaError_t cudaHostAlloc(void **block, size_t size, unsigned flags) {
  TRY(enter_context());
  *block = map_block(size);
  pthread_mutex_lock(&pinned_lock);
  header_of(*block)->next_pinned = pinned_blocks;
  pinned_blocks = header_of(*block);
  pthread_mutex_unlock(&pinned_lock);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **block, size_t size) {
  TRY(enter_context());
  if (allocated + size > capacity()) return fail(cudaErrorMemoryAllocation);
  *block = map_block(size);
  allocated += size;
  return cudaSuccess;
}

cudaError_t cudaFree(void *block) {
  TRY(enter_context());
  if (!block) return cudaSuccess;
  allocated -= header_of(block)->size;
  munmap(header_of(block), PAGE + header_of(block)->size);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
  *total = capacity();
  *unused = *total - allocated;
  return enter_context();
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  memmove(to, from, size);
  return wait_for_gpu(false);
}

// Within the GPU, only small blocks are really copied or set: those may be counts that the host reads back.
enum { SMALL_BLOCK = 64 << 10 };

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  bool involves_host = kind != cudaMemcpyDeviceToDevice;
  if (is_captured(stream) && involves_host && !is_pinned(from))
    note("escaped", "a graph holds a copy to the host, or from memory that is not pinned");
  if (!is_captured(stream) && (involves_host || size < SMALL_BLOCK)) memmove(to, from, size);
  return launch(stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  if (!is_captured(stream) && size < SMALL_BLOCK) memset(to, value, size);
  return launch(stream);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){
      .type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

// Triton asks for each argument's address on the device.
int cuPointerGetAttribute(void **answer, int attribute, void *pointer) {
  *answer = pointer;
  return 0;
}

// ---- The libraries, and looking up the driver's functions

int cublasCreate_v2(void **handle) { return make_in_context(handle); }

size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  enum { RESULT_BYTES = 96 };
  memset(results, 0, RESULT_BYTES);
  *found = 1;
  return 0;
}

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *input, long input_stride, long input_distance,
                        int input_type, void *output, long output_stride, long output_distance, int output_type,
                        long batch, size_t *workspace_bytes) {
  *workspace_bytes = 0;
  return 0;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  void *defined = dlsym(RTLD_DEFAULT, name);
  *function = defined ? defined : succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// NVIDIA's own libraries ask for the driver's private tables, and go on without them.
enum { NOT_FOUND = 500 };

int cuGetExportTable(void) { return NOT_FOUND; }

int cuGetProcAddress(void) { return NOT_FOUND; }

int cuGetProcAddress_v2(void) { return NOT_FOUND; }
