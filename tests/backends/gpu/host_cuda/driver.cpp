// A stand-in for libcuda with two devices, which the real cuda-bindings loads and calls.
//
// It is strict where a GPU could be lucky. Work runs only once something waits for its stream. Memory starts
// as garbage, ends at a guard page and faults once freed. A module works only in its own context.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

extern "C" {
long fake_is_eager;    // for callers whose allocator knows nothing of streams
long fake_is_dry;      // kernels are launched but never run, so that the host alone can be timed
long fake_is_stopped;  // by an assertion in a kernel; unlike a device, the stand-in can be set going again
long fake_launches, fake_waits, fake_allocations, fake_broken_captures, fake_last_stream, fake_last_device;
}

namespace {

enum Status {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, ASSERT = 710, CAPTURE_UNSUPPORTED = 900,
    CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906,
};
constexpr int DEVICES = 2;
constexpr size_t PAGE = 16384, CAPACITY = size_t(8) << 30, STACK = 256 << 10;

using Work = std::function<void()>;
struct Stream { std::deque<Work> queue; long queued = 0, done = 0; std::vector<Work>* capture = nullptr; bool blocks = false; };
struct Event { Stream* stream = nullptr; long mark = 0; bool is_captured = false; };
struct Module { void* library; intptr_t context; };
struct Function { int* facts; void (*copy)(void**, long long*); void (*run)(long long*); intptr_t context; };
struct Allocation { char* mapping; size_t mapped, size; int device; };

std::recursive_mutex mutex;
thread_local std::vector<intptr_t> contexts;  // a context is its device's ordinal plus one
thread_local int capture_mode;                // 0 is global, and 2 relaxed
std::map<std::pair<intptr_t, intptr_t>, Stream> streams;
std::map<uintptr_t, Allocation> allocations;
intptr_t stream_handles = 0x1000;

intptr_t current() { return contexts.empty() ? 0 : contexts.back(); }
Stream& stream_of(intptr_t handle) { return streams[{handle > 2 ? 0 : current(), handle ? handle : 1}]; }
bool is_any_capturing() {
    return std::any_of(streams.begin(), streams.end(), [](auto& entry) { return entry.second.capture; });
}
bool is_legacy_barred(intptr_t handle) {
    return handle < 2 && std::any_of(streams.begin(), streams.end(), [](auto& entry) { return entry.second.capture && entry.second.blocks; });
}
bool is_unsafe_now() { return capture_mode != 2 && is_any_capturing(); }
Status break_capture(Status status = CAPTURE_UNSUPPORTED) { return fake_broken_captures++, status; }
Status waited() { return fake_waits++, fake_is_stopped ? ASSERT : SUCCESS; }

void finish(Stream& stream, long mark) {
    while (stream.done < mark && !stream.queue.empty()) {
        Work work = std::move(stream.queue.front());
        stream.queue.pop_front();
        work();
        stream.done++;
    }
}

Status enqueue(intptr_t handle, Work work) {
    if (!current()) return INVALID_CONTEXT;
    if (is_legacy_barred(handle)) return break_capture(CAPTURE_IMPLICIT);
    Stream& stream = stream_of(handle);
    if (stream.capture) stream.capture->push_back(work);
    else stream.queue.push_back(work), stream.queued++;
    if (fake_is_eager) finish(stream, stream.queued);
    return SUCCESS;
}

void release(uintptr_t pointer) {
    Allocation allocation = allocations.at(pointer);
    allocations.erase(pointer);
    mmap(allocation.mapping, allocation.mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// The threads of a block are coroutines, each run up to its next barrier in turn, and a warp as far as it can
// go before the next starts. They are started once with ucontext and then switched by jumps, which need no
// system call.
enum Stop { FINISHED, AT_BLOCK_BARRIER, AT_WARP_BARRIER } stopped_at;
jmp_buf scheduler, fibers[1024];
const Function* running;
long long* running_words;
unsigned started;
void yield(unsigned thread, Stop stop) { stopped_at = stop; if (!_setjmp(fibers[thread])) _longjmp(scheduler, 1); }
void resume(unsigned thread) { if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1); }
void fiber() {
    for (unsigned thread = started++;;) yield(thread, FINISHED), running->run(running_words);
}
void start_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK), 0, STACK};
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

}  // namespace

extern "C" {

struct Coordinate { unsigned x; } threadIdx, blockIdx;
void __syncthreads() { yield(threadIdx.x, AT_BLOCK_BARRIER); }
void __syncwarp() { yield(threadIdx.x, AT_WARP_BARRIER); }
long fake_live_allocations() { return allocations.size(); }

static void run_block(const Function& function, unsigned threads, long long* words) {
    if (!function.facts[2]) {
        for (threadIdx.x = threads; threadIdx.x-- > 0;) function.run(words);
        return;
    }
    while (started < threads) start_fiber();
    running = &function, running_words = words;
    // Runs `part` on each of a group, in an order that changes every time, and all must stop at one place.
    auto together = [](unsigned count, bool& upward, auto part) {
        upward = !upward;
        Stop first;
        for (unsigned turn = 0; turn < count; turn++) {
            part(upward ? turn : count - 1 - turn);
            if (!turn) first = stopped_at;
            if (first != stopped_at) fputs("only some threads reached a barrier\n", stderr), abort();
        }
    };
    bool warps_upward = blockIdx.x % 2, lanes_upward = warps_upward;
    do together((threads + 31) / 32, warps_upward, [&](unsigned warp) {
        do together(std::min(threads, 32u), lanes_upward, [&](unsigned lane) { resume(threadIdx.x = 32 * warp + lane); });
        while (stopped_at == AT_WARP_BARRIER);
    });
    while (stopped_at != FINISHED);
}

#define LOCKED std::lock_guard<std::recursive_mutex> guard(mutex)
#define IN_CONTEXT LOCKED; if (!current()) return INVALID_CONTEXT

Status cuInit(unsigned) { return SUCCESS; }
Status cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = DEVICES, SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < DEVICES ? SUCCESS : INVALID_DEVICE; }
Status cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Host %d", device), SUCCESS; }
Status cuDeviceTotalMem(size_t* size, int) { return *size = CAPACITY, SUCCESS; }
Status cuDeviceGetAttribute(int* value, int attribute, int) {
    static const std::map<int, int> known = {{75, 9}, {76, 0}, {115, 1}};  // sm_90, with memory pools
    return known.count(attribute) ? (*value = known.at(attribute), SUCCESS) : INVALID_VALUE;
}

Status cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, SUCCESS; }
Status cuCtxGetCurrent(intptr_t* context) { return *context = current(), SUCCESS; }
Status cuCtxGetDevice(int* device) { IN_CONTEXT; return *device = current() - 1, SUCCESS; }
Status cuCtxPushCurrent(intptr_t context) { return contexts.push_back(context), SUCCESS; }
Status cuCtxPopCurrent(intptr_t* context) { IN_CONTEXT; return *context = current(), contexts.pop_back(), SUCCESS; }
Status cuCtxSynchronize() {
    IN_CONTEXT;
    if (is_any_capturing()) return break_capture();
    for (auto& [key, stream] : streams) finish(stream, stream.queued);
    return waited();
}

Status cuStreamCreate(intptr_t* handle, unsigned flags) { IN_CONTEXT; return stream_of(*handle = ++stream_handles).blocks = !flags, SUCCESS; }
Status cuStreamSynchronize(intptr_t handle) {
    IN_CONTEXT;
    Stream& stream = stream_of(handle);
    if (stream.capture || is_unsafe_now()) return break_capture();
    return finish(stream, stream.queued), waited();
}
Status cuEventCreate(Event** event, unsigned) { IN_CONTEXT; return *event = new Event, SUCCESS; }
Status cuEventDestroy(Event* event) { return delete event, SUCCESS; }
Status cuEventRecord(Event* event, intptr_t handle) {
    IN_CONTEXT;
    return *event = {&stream_of(handle), stream_of(handle).queued, !!stream_of(handle).capture}, SUCCESS;
}
Status cuEventSynchronize(Event* event) {
    LOCKED;
    if (event->is_captured || is_unsafe_now()) return break_capture();
    return finish(*event->stream, event->mark), waited();
}
Status cuStreamWaitEvent(intptr_t handle, Event* event, unsigned) {
    LOCKED;
    if (stream_of(handle).capture && !event->is_captured) return break_capture(CAPTURE_ISOLATION);
    return enqueue(handle, [at = *event] { finish(*at.stream, at.mark); });
}

Status cuStreamIsCapturing(intptr_t handle, int* status) {
    IN_CONTEXT;
    return *status = !!stream_of(handle).capture, is_legacy_barred(handle) ? CAPTURE_IMPLICIT : SUCCESS;
}
Status cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }
Status cuStreamBeginCapture(intptr_t handle, int) { IN_CONTEXT; return stream_of(handle).capture = new std::vector<Work>, SUCCESS; }
Status cuStreamEndCapture(intptr_t handle, std::vector<Work>** graph) {
    IN_CONTEXT;
    return *graph = stream_of(handle).capture, stream_of(handle).capture = nullptr, SUCCESS;
}
Status cuGraphLaunch(std::vector<Work>* graph, intptr_t handle) {
    IN_CONTEXT;
    for (Work& work : *graph) enqueue(handle, work);
    return SUCCESS;
}

Status cuMemAllocAsync(uintptr_t* pointer, size_t size, intptr_t handle) {
    IN_CONTEXT;
    if (is_unsafe_now() && !stream_of(handle).capture) return break_capture();
    fake_allocations++;
    if (!size) return INVALID_VALUE;
    if (size > CAPACITY) return OUT_OF_MEMORY;
    size_t usable = (size + PAGE - 1) / PAGE * PAGE, mapped = usable + 2 * PAGE;
    char* mapping = (char*)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + PAGE, usable, PROT_READ | PROT_WRITE);
    memset(mapping + PAGE, 0xA5, usable);
    *pointer = uintptr_t(mapping + PAGE + usable - size) / 16 * 16;
    allocations[*pointer] = {mapping, mapped, size, int(current() - 1)};
    return SUCCESS;
}
Status cuMemAlloc(uintptr_t* pointer, size_t size) { LOCKED; return fake_waits++, cuMemAllocAsync(pointer, size, 0); }
Status cuMemFree(uintptr_t pointer) { IN_CONTEXT; Status status = cuCtxSynchronize(); return release(pointer), status; }
Status cuMemFreeAsync(uintptr_t pointer, intptr_t handle) {
    IN_CONTEXT;
    if (is_unsafe_now() && !stream_of(handle).capture) return break_capture();
    return enqueue(handle, [=] { release(pointer); });
}
Status cuMemHostAlloc(void** pointer, size_t size, unsigned) { IN_CONTEXT; return *pointer = malloc(size), SUCCESS; }
Status cuMemHostGetDevicePointer(void** device, void* host, unsigned) { IN_CONTEXT; return *device = host, SUCCESS; }
Status cuPointerGetAttribute(int* value, int attribute, uintptr_t pointer) {
    LOCKED;
    auto after = allocations.upper_bound(pointer);
    if (attribute != 9 || after == allocations.begin()) return INVALID_VALUE;  // 9: the device's ordinal
    return *value = (--after)->second.device, SUCCESS;
}
Status cuMemcpyHtoDAsync(void* to, const void* from, size_t size, intptr_t handle) {
    LOCKED;
    return enqueue(handle, [=] { memcpy(to, from, size); });
}
Status cuMemcpyDtoHAsync(void* to, const void* from, size_t size, intptr_t handle) {
    Status status = cuMemcpyHtoDAsync(to, from, size, handle);
    return status ? status : cuStreamSynchronize(handle);  // as for any memory that is not page-locked
}
Status cuMemsetD8Async(void* to, unsigned char value, size_t count, intptr_t handle) {
    LOCKED;
    return enqueue(handle, [=] { memset(to, value, count); });
}
Status cuMemsetD32Async(unsigned* to, unsigned value, size_t count, intptr_t handle) {
    LOCKED;
    return enqueue(handle, [=] { std::fill_n(to, count, value); });
}

// An image is the path of a library that was built with kernel.h.
Status cuModuleLoadData(Module** module, const char* path) {
    IN_CONTEXT;
    *module = new Module{dlopen(path, RTLD_NOW), current()};
    return (*module)->library ? SUCCESS : INVALID_IMAGE;
}
Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
    auto find = [&](const char* suffix) { return dlsym(module->library, (name + std::string(suffix)).c_str()); };
    *function = new Function{(int*)find("_facts"), (void (*)(void**, long long*))find("_copy"),
                             (void (*)(long long*))find("_run"), module->context};
    return find("") ? SUCCESS : NOT_FOUND;
}
Status cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                      unsigned threads_y, unsigned threads_z, unsigned shared, intptr_t handle, void** arguments,
                      void** extra) {
    IN_CONTEXT;
    if (function->context != current()) return INVALID_HANDLE;
    if (!blocks || blocks > INT32_MAX || !threads || int(threads) > function->facts[1] || threads > 1024) return INVALID_VALUE;
    if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared || extra || !arguments) return INVALID_VALUE;
    std::vector<long long> words(function->facts[0]);
    function->copy(arguments, words.data());
    fake_launches++, fake_last_stream = handle, fake_last_device = current() - 1;
    if (fake_is_dry) return SUCCESS;
    return enqueue(handle, [=]() mutable {
        if (fake_is_stopped) return;
        for (blockIdx.x = blocks; blockIdx.x-- > 0;) run_block(*function, threads, words.data());
    });
}

Status cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* found) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, name);
    if (found) *found = !*function;
    return SUCCESS;
}

}  // extern "C"
