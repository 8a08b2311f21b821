// Takes the place of libcuda on a machine without a GPU. It keeps memory on the host, and refuses
// and reports each call that breaks a limit which CUDA documents. With KILN_RUN_KERNELS in the
// environment, it interprets the kernels. With KILN_COUNT_BYTES too, it runs one block of each, and
// prints what they would all read from global memory.
#include "Machine.h"

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Status : int { Success = 0, InvalidValue = 1, InvalidContext = 201, NotSupported = 801 };

constexpr int kSharedBytes = 99 << 10, kThreads = 1024, kGridRows = 65535, kLongestLoad = 16;

const bool kRunsKernels = std::getenv("KILN_RUN_KERNELS");
const bool kCountsBytes = std::getenv("KILN_COUNT_BYTES");

std::mutex mutex;
std::map<const char *, size_t> allocations;
thread_local std::vector<void *> contexts;
char handle;

Status refuse(const std::string &problem, Status status = InvalidValue) {
  std::fprintf(stderr, "CUDA refuses: %s\n", problem.c_str());
  return status;
}

bool isAllocated(const void *address, size_t bytes) {
  std::scoped_lock lock(mutex);
  const auto *start = static_cast<const char *>(address);
  auto next = allocations.upper_bound(start);
  return next != allocations.begin() &&
         start + bytes <= std::prev(next)->first + std::prev(next)->second;
}

Status remember(char *address, size_t bytes) {
  std::scoped_lock lock(mutex);
  // Nothing tells us when an adopted tensor is freed, and its entry would hide this one.
  allocations.erase(allocations.lower_bound(address), allocations.lower_bound(address + bytes));
  allocations[address] = bytes;
  return Success;
}

Status pin(char *address, size_t bytes) {
  return isAllocated(address, 1) ? refuse("pinning memory twice") : remember(address, bytes);
}

Status forget(char *address) {
  std::scoped_lock lock(mutex);
  allocations.erase(address);
  return Success;
}

/// What a kernel has not written is NaN, or zero unless all of them run.
char *newMemory(size_t bytes) {
  auto *memory = static_cast<char *>(std::calloc(bytes + kLongestLoad, 1));
  std::memset(memory, -1, kRunsKernels && !kCountsBytes ? bytes : 0);
  return memory;
}

Status allocate(char **address, size_t bytes) {
  if (contexts.empty())
    return refuse("an allocation without a context", InvalidContext);
  if (bytes == 0)
    return refuse("an allocation of no bytes");
  return remember(*address = newMemory(bytes), bytes);
}

Status allocateFromPool(char **address, size_t bytes) {
  *address = bytes == 0 ? nullptr : newMemory(bytes);
  return bytes == 0 ? Success : remember(*address, bytes);
}

Status releaseToPool(char *address) {
  forget(address);
  std::free(address);
  return Success;
}

Status release(char *address) {
  return contexts.empty() ? refuse("a free without a context", InvalidContext)
                          : releaseToPool(address);
}

Status upload(char *target, const char *source, size_t bytes) {
  if (bytes > 0 && !isAllocated(target, bytes))
    return refuse("a copy beyond its target");
  std::memmove(target, source, bytes);
  return Success;
}

Status copy(char *target, const char *source, size_t bytes) {
  return bytes > 0 && !isAllocated(source, bytes) ? refuse("a copy beyond its source")
                                                  : upload(target, source, bytes);
}

template <typename Word> Status fill(char *target, Word value, size_t count) {
  std::vector<Word> words(count, value);
  return upload(target, reinterpret_cast<const char *>(words.data()), count * sizeof(Word));
}

Status loadModule(std::string **module, const char *ptx) {
  *module = new std::string(ptx);
  return Success;
}

Status findKernel(ptx::Program **kernel, const std::string *module, const char *name) try {
  *kernel = new ptx::Program(*module, name, /*withBody=*/kRunsKernels);
  return Success;
} catch (const std::exception &error) {
  return refuse(error.what());
}

Status launch(ptx::Program *kernel, unsigned x, unsigned y, unsigned z, unsigned width,
              unsigned height, unsigned depth, unsigned sharedBytes, void *, void **arguments) try {
  std::ostringstream text;
  text << kernel->name << " on a grid of " << x << 'x' << y << 'x' << z;
  uint64_t threads = uint64_t{width} * height * depth;
  if (x == 0 || y == 0 || z == 0 || x > INT32_MAX || y > kGridRows || z > kGridRows)
    return refuse(text.str());
  if (threads == 0 || threads > kThreads || depth > 64 || sharedBytes > kSharedBytes)
    return refuse("the threads or shared memory of " + text.str());
  for (auto [slot, bytes, isPointer] : kernel->parameters) {
    std::memcpy(&kernel->initial[slot], *arguments++, bytes);
    // An empty tensor may have no address, or lie at the very end of an allocation.
    auto *address = std::bit_cast<char *>(kernel->initial[slot]);
    if (isPointer && address && !isAllocated(address, 0))
      return refuse("a pointer to no allocation, for " + text.str());
  }
  std::printf("launched %s\n", text.str().c_str());
  if (!kRunsKernels)
    return Success;
  ptx::Machine machine(*kernel, static_cast<int>(threads), sharedBytes, isAllocated);
  for (unsigned block = 0; block < (kCountsBytes ? 1 : x); ++block)
    machine.runBlock(block);
  if (kCountsBytes)
    std::printf("read %zu\n", machine.bytesRead * x);
  return Success;
} catch (const std::exception &error) {
  return refuse(kernel->name + " has " + error.what());
}

/// CUDA_KERNEL_NODE_PARAMS_v1.
struct KernelParameters {
  ptx::Program *kernel;
  std::array<unsigned, 7> sizes;
  void **arguments;
};

/// It holds a copy of its arguments.
struct Node {
  explicit Node(const KernelParameters &given) : parameters(given) {
    for (size_t at = 0; at < given.kernel->parameters.size(); ++at)
      std::memcpy(&values.emplace_back(), given.arguments[at], given.kernel->parameters[at].bytes);
  }

  KernelParameters parameters;
  std::vector<ptx::Bits> values;
};

/// A chain of kernels. The handle of one is its number, from 1.
using Graph = std::vector<Node>;

Status describe(Status, const char **text) {
  *text = "refused by the stand-in for CUDA";
  return Success;
}

template <typename Function> void *entry(Function *function) {
  return reinterpret_cast<void *>(function);
}

Status giveHandle(void **result) {
  *result = &handle;
  return Success;
}

} // namespace

// These are also called by name.
extern "C" {

Status cuInit() { return Success; }

Status cuDeviceGetCount(int *count) {
  *count = 1;
  return Success;
}

Status cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return Success;
}

Status cuDeviceGetName(char *name, int length) {
  std::snprintf(name, length, "stand-in");
  return Success;
}

/// Those of an sm_80, with no more shared memory than every later GPU has.
Status cuDeviceGetAttribute(int *value, int attribute) {
  static const std::map<int, int> known{
      {1, kThreads},  {2, kThreads},      {3, kThreads},     {4, 64},  {5, INT32_MAX},
      {6, kGridRows}, {7, kGridRows},     {8, 48 << 10},     {10, 32}, {75, 8},
      {76, 0},        {81, kSharedBytes}, {97, kSharedBytes}};
  *value = known.contains(attribute) ? known.at(attribute) : 1;
  return Success;
}

Status cuDevicePrimaryCtxRetain(void **context) { return giveHandle(context); }

Status cuCtxPushCurrent_v2(void *context) {
  contexts.push_back(context);
  return Success;
}

Status cuCtxPopCurrent_v2(void **context) {
  if (contexts.empty())
    return refuse("a pop without a context", InvalidContext);
  if (context)
    *context = contexts.back();
  contexts.pop_back();
  return Success;
}

Status cuGetErrorString(Status status, const char **text) { return describe(status, text); }

Status cuStreamSynchronize() { return Success; }

/// Not CUDA's. It lets a test pass the host's memory off as the GPU's.
Status standInAdopt(char *address, size_t bytes) { return remember(address, bytes); }

Status cuMemcpyHtoDAsync_v2(char *target, const char *source, size_t bytes) {
  return upload(target, source, bytes);
}

Status cuMemcpyDtoHAsync_v2(char *target, const char *source, size_t bytes) {
  if (!isAllocated(source, bytes))
    return refuse("a copy beyond its source");
  std::memcpy(target, source, bytes);
  return Success;
}

Status cuMemcpyAsync(char *target, const char *source, size_t bytes) {
  return copy(target, source, bytes);
}

Status cuMemsetD8Async(char *target, uint8_t value, size_t count) {
  return fill(target, value, count);
}

Status cuMemsetD16Async(char *target, uint16_t value, size_t count) {
  return fill(target, value, count);
}

Status cuMemsetD32Async(char *target, uint32_t value, size_t count) {
  return fill(target, value, count);
}

Status cuFuncGetParamInfo(const ptx::Program *kernel, size_t number, size_t *, size_t *bytes) {
  if (number >= kernel->parameters.size())
    return InvalidValue;
  *bytes = kernel->parameters[number].bytes;
  return Success;
}

Status cuGraphCreate(Graph **graph) {
  *graph = new Graph;
  return Success;
}

Status cuGraphAddKernelNode(size_t *node, Graph *graph, const size_t *after, size_t count,
                            const KernelParameters *parameters) {
  if (!graph->empty() && (count != 1 || *after != graph->size()))
    return refuse("a kernel that does not wait for the one before");
  graph->emplace_back(*parameters);
  *node = graph->size();
  return Success;
}

Status cuGraphInstantiateWithFlags(Graph **executable, const Graph *graph) {
  *executable = new Graph(*graph);
  return Success;
}

Status cuGraphExecKernelNodeSetParams(Graph *executable, size_t node,
                                      const KernelParameters *parameters) {
  executable->at(node - 1) = Node(*parameters);
  return Success;
}

Status cuGraphLaunch(Graph *executable, void *stream) {
  std::printf("launched a graph\n");
  for (Node &node : *executable) {
    std::vector<void *> arguments;
    arguments.reserve(node.values.size());
    for (ptx::Bits &value : node.values)
      arguments.push_back(&value);
    auto [x, y, z, width, height, depth, sharedBytes] = node.parameters.sizes;
    if (Status status = launch(node.parameters.kernel, x, y, z, width, height, depth, sharedBytes,
                               stream, arguments.data()))
      return status;
  }
  return Success;
}

Status cuGraphDestroy(const Graph *graph) {
  delete graph;
  return Success;
}

Status cuGraphExecDestroy(const Graph *executable) { return cuGraphDestroy(executable); }

/// Each function here leaves out the trailing arguments that it does not need.
Status cuGetProcAddress(const char *name, void **function) {
  static const std::map<std::string, void *> served{
      {"cuCtxPopCurrent", entry(cuCtxPopCurrent_v2)},
      {"cuCtxPushCurrent", entry(cuCtxPushCurrent_v2)},
      {"cuCtxSetCurrent", entry(+[](void *context) {
         contexts.resize(contexts.size() - !contexts.empty());
         return context ? cuCtxPushCurrent_v2(context) : Success;
       })},
      {"cuDeviceGet", entry(cuDeviceGet)},
      {"cuDeviceGetAttribute", entry(cuDeviceGetAttribute)},
      {"cuDeviceGetCount", entry(cuDeviceGetCount)},
      {"cuDeviceGetName", entry(cuDeviceGetName)},
      {"cuDevicePrimaryCtxRetain", entry(giveHandle)},
      {"cuEventCreate", entry(giveHandle)},
      {"cuGetErrorName", entry(describe)},
      {"cuGetErrorString", entry(describe)},
      {"cuGetProcAddress", entry(cuGetProcAddress)},
      {"cuGraphLaunch", entry(cuGraphLaunch)},
      {"cuLaunchHostFunc", entry(+[](void *, void (*call)(void *), void *data) {
         call(data);
         return Success;
       })},
      {"cuLaunchKernel", entry(launch)},
      {"cuMemAlloc", entry(allocate)},
      {"cuMemAllocFromPoolAsync", entry(allocateFromPool)},
      {"cuMemAllocManaged", entry(allocate)},
      {"cuMemFree", entry(release)},
      {"cuMemFreeAsync", entry(releaseToPool)},
      {"cuMemFreeHost", entry(release)},
      {"cuMemHostAlloc", entry(allocate)},
      {"cuMemHostGetDevicePointer", entry(+[](void **device, void *host) {
         *device = host;
         return Success;
       })},
      {"cuMemHostRegister", entry(pin)},
      {"cuMemHostUnregister", entry(forget)},
      {"cuMemPoolCreate", entry(giveHandle)},
      {"cuMemcpyAsync", entry(copy)},
      {"cuMemcpyHtoDAsync", entry(upload)},
      {"cuMemsetD16Async", entry(fill<uint16_t>)},
      {"cuMemsetD32Async", entry(fill<uint32_t>)},
      {"cuMemsetD8Async", entry(fill<uint8_t>)},
      {"cuModuleGetFunction", entry(findKernel)},
      {"cuModuleLoadDataEx", entry(loadModule)},
      {"cuStreamCreate", entry(giveHandle)},
  };
  // All work is done at once, so there is nothing to wait for.
  static const std::set<std::string> ignored{
      "cuDeviceGetUuid",  "cuDevicePrimaryCtxRelease", "cuEventDestroy",      "cuEventQuery",
      "cuEventRecord",    "cuEventSynchronize",        "cuFuncSetAttribute",  "cuInit",
      "cuMemPoolDestroy", "cuMemPoolSetAttribute",     "cuMemPoolTrimTo",     "cuMemPrefetchAsync",
      "cuModuleUnload",   "cuStreamDestroy",           "cuStreamSynchronize", "cuStreamWaitEvent"};
  *function = served.contains(name) ? served.at(name)
              : ignored.contains(name)
                  ? entry(cuInit)
                  : entry(+[] { return refuse("a call that the stand-in lacks", NotSupported); });
  return Success;
}

} // extern "C"
