/* A strict stand-in for libcuda.so.1, so that the unmodified product can be tested without a GPU.
 *
 * - It has two devices, and honours CUDA_VISIBLE_DEVICES.
 * - Device memory is a file under $STANDIN_DIR, in use while it is locked. Device pointers cannot be dereferenced.
 * - Work is queued on its stream and runs only when waited for, so a missing wait always reads stale data.
 * - No call waits unless NVIDIA promises that it does. A free, an unmapping and an unpinning do not.
 * - What NVIDIA's documentation calls undefined is written to $STANDIN_DIR/violations, and aborts.
 * - A call that conflicts with a graph's capture fails and ruins it. Captured work never runs.
 * - A file there named fail-<function> makes it return the code in that file. With one named faulted, every call that
 *   uses a context gives a sticky error. no-vmm, no-rdma, no-peers, peers-refused and old-driver do as they say.
 *   With mig, the two devices are instances of one GPU.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICES 2
#define CAPACITY (256ul << 20)
#define GRANULARITY (2ul << 20)
#define STREAMS 64
#define REGIONS 1024
#define OK CUDA_SUCCESS
#define INVALID CUDA_ERROR_INVALID_VALUE

/* Bytes of a memory file, locked by: whoever keeps it, importers of its classic handle, and their exporter. */
enum { IN_USE, IMPORTED, EXPORTED };
typedef enum { UNUSED, RESERVED, MAPPED, ALLOCATED, OPENED, PINNED } Kind;
typedef struct { Kind kind; char *start, *data; size_t size; int device, access[DEVICES], fd, opens, rdma, cached; char name[64]; } Region;
typedef struct { int fd, device, exportable; size_t size; int rdma; } Memory;
/* A copy, between peers if it has a `value`; without `src` a fill; without `dst` a wait for `*src`, or for the
 * count of what the stream `other` has done, to reach `value`. */
typedef struct Work { struct Work *next; char *dst, *src; size_t width, height, dst_pitch, src_pitch; unsigned value; CUstream other; } Work;
struct CUctx_st { int device, retained; };
struct CUstream_st { CUcontext context; Work *first, *last; long queued, done; int blocking, capture, capture_mode; pthread_t capturer; };
struct CUevent_st { CUcontext context; long after[STREAMS]; CUstream captured_in; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t owner;
static int visible[DEVICES], device_count, stream_count = DEVICES, serial;
static long live_handles, live_events, pins_made, pageable_bytes, most_queued;
static struct CUctx_st contexts[DEVICES];
static struct CUstream_st streams[STREAMS];
static Region regions[REGIONS];
static __thread CUcontext stack[16];
static __thread int depth;
static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static const char *path(const char *prefix, const char *name) {
    static __thread char text[4096];
    snprintf(text, sizeof text, "%s/%s%s", getenv("STANDIN_DIR"), prefix, name);
    return text;
}

static void violation(const char *what) {
    dprintf(open(path("", "violations"), O_WRONLY | O_CREAT | O_APPEND, 0600), "%s\n", what);
    abort();
}

static int is_set(const char *setting) { return !access(path("", setting), F_OK); }

static CUresult injected(const char *function) {
    int code = 0;
    char unversioned[64];
    sscanf(function, "%63[^_]", unversioned);
    FILE *file = fopen(path("fail-", unversioned), "re");
    if (file && fscanf(file, "%d", &code) != 1) code = 0;
    if (file) fclose(file);
    return code;
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&mutex); }

#define ENTER                                                  \
    if (!owner) return CUDA_ERROR_NOT_INITIALIZED;                   \
    if (owner != getpid()) violation("use after fork");              \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex); \
    if ((held = injected(__func__))) return held
#define NEED_CONTEXT if (!depth) return CUDA_ERROR_INVALID_CONTEXT
#define STICKY if (is_set("faulted")) return CUDA_ERROR_ILLEGAL_ADDRESS
#define ENTER_CONTEXT ENTER; NEED_CONTEXT; STICKY
#define TRY(call) if ((held = (call))) return held
#define CURRENT (stack[depth - 1])
#define NEED_DEVICE(device) if ((device) < 0 || (device) >= device_count) return CUDA_ERROR_INVALID_DEVICE

/* What conflicts with a capture */

static CUresult ruin(CUstream s, CUresult code) { return s->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED, code; }

/* For the calls that NVIDIA calls potentially unsafe. It gives no list, so this is any that allocates, maps or waits. */
static CUresult unsafe(void) {
    CUresult code = OK;
    for (CUstream s = streams; s < streams + stream_count; s++) {
        if (!s->capture || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
        if (pthread_equal(s->capturer, pthread_self())
                ? s->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                : s->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            code = ruin(s, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return code;
}

/* For a use of the whole context, or of its legacy stream, whatever the thread and its mode. */
static CUresult conflict(CUcontext context, int is_legacy) {
    CUresult code = OK;
    for (CUstream s = streams; s < streams + stream_count; s++)
        if (s->capture && s->context == context && (s->blocking || !is_legacy))
            code = ruin(s, is_legacy ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return code;
}

static int run_until(CUstream s, long count, int block);

static void wait_for_context(CUcontext context) {
    long queued[STREAMS] = {0};
    for (int i = 0; i < stream_count; i++) queued[i] = streams[i].context == context ? streams[i].queued : 0;
    for (int i = 0; i < stream_count; i++) run_until(&streams[i], queued[i], 1);
}

/* Devices and contexts */

CUresult cuInit(unsigned flags) {
    if (owner) return owner == getpid() ? OK : CUDA_ERROR_NOT_INITIALIZED;
    if (flags) return INVALID;
    char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
    for (; *list >= '0' && *list < '0' + DEVICES && device_count < DEVICES; list += list[1] ? 2 : 1)
        visible[device_count++] = *list - '0';
    if (!device_count) return CUDA_ERROR_NO_DEVICE;
    for (int i = 0; i < DEVICES; i++) contexts[i].device = i, streams[i].context = &contexts[i];
    owner = getpid();
    return OK;
}

CUresult cuDriverGetVersion(int *version) { return *version = is_set("old-driver") ? 12040 : CUDA_VERSION, OK; }
CUresult cuDeviceGetCount(int *count) { ENTER; return *count = device_count, OK; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { ENTER; NEED_DEVICE(ordinal); return *device = ordinal, OK; }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER; NEED_DEVICE(device);
    memset(uuid->bytes, 0xA0 + visible[device], 16);
    uuid->bytes[3] = 0;
    return OK;
}

/* CUDA 12's function of the plain name, which gives a MIG instance the UUID of its whole GPU. */
CUresult standin_first_uuid(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid(uuid, is_set("mig") ? 0 : device); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER; NEED_DEVICE(device);
    if (attribute == CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) return *value = !is_set("old-driver"), OK;
    if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) return *value = !is_set("no-rdma"), OK;
    if (attribute != CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED &&
        attribute != CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) return INVALID;
    return *value = !is_set("no-vmm"), OK;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER; NEED_DEVICE(device); NEED_DEVICE(peer);
    return *can = device != peer && !is_set("no-peers"), OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER; NEED_DEVICE(device);
    return (*context = &contexts[device])->retained = 1, OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER; NEED_DEVICE(device);
    return *flags = 0, *active = contexts[device].retained, OK;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER;
    if (depth == 16) violation("contexts are pushed and never popped");
    return stack[depth++] = context, OK;
}

CUresult cuCtxPopCurrent(CUcontext *context) { ENTER; NEED_CONTEXT; return *context = stack[--depth], OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { ENTER; return *context = depth ? CURRENT : NULL, OK; }
CUresult cuCtxGetDevice(CUdevice *device) { ENTER_CONTEXT; return *device = CURRENT->device, OK; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = thread_mode;
    return thread_mode = *mode, *mode = before, OK;
}

/* Regions of the address space */

static Region *overlapping(const char *start, size_t size) {
    for (Region *r = regions; r < regions + REGIONS; r++)
        if (r->kind && start < r->start + r->size && r->start < start + size) return r;
    return NULL;
}

static Region *starting(CUdeviceptr address, Kind kind) {
    Region *r = overlapping((char *)address, 1);
    return r && r->start == (char *)address && r->kind == kind ? r : NULL;
}

static Region *new_region(Kind kind, char *start, size_t size) {
    Region *r = regions;
    while (r->kind) if (++r == regions + REGIONS) violation("too many regions");
    start = start ?: mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *r = (Region){.kind = kind, .start = start, .size = size, .fd = -1}, r;
}

static void back(Region *r, int fd, int device, int access) {
    r->data = mmap(NULL, r->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    madvise(r->data, r->size, MADV_DONTFORK);
    r->device = device, r->access[device] = access;
}

static void require_idle(Region *r, const char *complaint) {
    for (CUstream s = streams; s < streams + stream_count; s++)
        for (Work *w = s->first; w; w = w->next)
            if (overlapping(w->dst, 1) == r || overlapping(w->src, 1) == r) violation(complaint);
}

static void remove_region(Region *r) {
    if (r->data) munmap(r->data, r->size);
    if (r->fd >= 0) close(r->fd);
    munmap(r->start, r->size);
    r->kind = UNUSED;
}

/* Memory files */

static int lock_byte(int fd, int command, int byte) {
    struct flock lock = {.l_type = command == F_OFD_GETLK ? F_WRLCK : F_RDLCK, .l_start = byte, .l_len = 1};
    fcntl(fd, command, &lock);
    return lock.l_type != F_UNLCK;
}

static size_t bytes_in_use(int device) {
    size_t used = 0;
    DIR *folder = opendir(path("", ""));
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        if (strncmp(entry->d_name, "gpu", 3) || entry->d_name[3] != '0' + visible[device]) continue;
        int fd = open(path("", entry->d_name), O_RDONLY | O_CLOEXEC);
        if (!fstat(fd, &status) && lock_byte(fd, F_OFD_GETLK, IN_USE)) used += status.st_size;
        /* It gets its size only after its lock, so this one has been let go. */
        else if (fd >= 0 && status.st_size) unlink(path("", entry->d_name));
        close(fd);
    }
    return closedir(folder), used;
}

static int new_file(int device, size_t size, int rdma, char *name) {
    if (size > CAPACITY - bytes_in_use(device)) return -1;
    snprintf(name, 64, "gpu%d-%d-%d%s", visible[device], getpid(), serial++, rdma ? "-rdma" : "");
    int fd = open(path("", name), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    lock_byte(fd, F_OFD_SETLK, IN_USE);
    if (ftruncate(fd, size)) violation("no room for the stand-in's memory");
    /* A GPU does not hand out zeros. */
    char *data = mmap(NULL, size, PROT_WRITE, MAP_SHARED, fd, 0);
    memset(data, 0xCD, size), munmap(data, size);
    return fd;
}

static int device_named(const char *name) {
    for (int device = 0; device < device_count; device++) if (name[3] == '0' + visible[device]) return device;
    return -1;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER_CONTEXT;
    return *available = CAPACITY - bytes_in_use(CURRENT->device), *total = CAPACITY, OK;
}

/* Virtual memory management */

static CUresult new_handle(CUmemGenericAllocationHandle *handle, Memory memory) {
    live_handles++;
    return *handle = (CUmemGenericAllocationHandle)memcpy(malloc(sizeof memory), &memory, sizeof memory), OK;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags kind) {
    ENTER; NEED_DEVICE(p->location.id);
    return (void)kind, *size = GRANULARITY, OK;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *p, unsigned long long flags) {
    ENTER; NEED_DEVICE(p->location.id);
    if (is_set("no-vmm")) return CUDA_ERROR_NOT_SUPPORTED;
    if (flags || !size || size % GRANULARITY || p->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        p->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return INVALID;
    if (p->allocFlags.gpuDirectRDMACapable && is_set("no-rdma")) return CUDA_ERROR_INVALID_DEVICE;
    char name[64];
    int fd = new_file(p->location.id, size, p->allocFlags.gpuDirectRDMACapable, name);
    if (fd < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    return new_handle(handle, (Memory){fd, p->location.id, p->requestedHandleTypes, size, p->allocFlags.gpuDirectRDMACapable});
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER;
    if (flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !(((Memory *)handle)->exportable & type)) return INVALID;
    return *(int *)fd = dup(((Memory *)handle)->fd), OK;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type) {
    ENTER;
    char link[64], target[4096] = "";
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%ld", (long)fd);
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat((long)fd, &status) ||
        readlink(link, target, sizeof target - 1) < 0 || strncmp(basename(target), "gpu", 3)) return INVALID;
    NEED_DEVICE(device_named(basename(target)));
    return new_handle(handle, (Memory){fcntl((long)fd, F_DUPFD_CLOEXEC, 0), device_named(basename(target)), 0, status.st_size, !!strstr(basename(target), "-rdma")});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    if (((Memory *)handle)->fd < 0) violation("release of a released handle");
    close(((Memory *)handle)->fd);
    return ((Memory *)handle)->fd = -1, live_handles--, OK;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    ENTER;
    if (flags || hint || !size || size % GRANULARITY || alignment & (alignment - 1)) return INVALID;
    return *address = (CUdeviceptr)new_region(RESERVED, NULL, size)->start, OK;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER; STICKY; TRY(unsafe());
    Region *r = starting(address, RESERVED);
    Memory *memory = (Memory *)handle;
    if (memory->fd < 0) violation("map of a released handle");
    if (!r || flags || offset || size != r->size || size != memory->size) return INVALID;
    return back(r, memory->fd, memory->device, 0), r->rdma = memory->rdma, r->kind = MAPPED, OK;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER;
    Region *r = starting(address, MAPPED);
    if (!r || size != r->size || !count) return INVALID;
    for (const CUmemAccessDesc *each = access; each < access + count; each++) {
        if (each->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return INVALID;
        NEED_DEVICE(each->location.id);
        if (each->location.id != r->device && (is_set("no-peers") || is_set("peers-refused"))) return CUDA_ERROR_INVALID_DEVICE;
        r->access[each->location.id] = each->flags;
    }
    return OK;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER;
    Region *r = overlapping((char *)address, 1);
    if (r && attribute == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE) return *(char *)value = r->rdma, OK;
    if (!r || attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return INVALID;
    return *(unsigned *)value = r->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, OK;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER; STICKY; TRY(unsafe());
    Region *r = starting(address, MAPPED);
    if (!r || size != r->size) return INVALID;
    require_idle(r, "unmap with work pending");
    return munmap(r->data, size), r->data = NULL, memset(r->access, 0, sizeof r->access), r->kind = RESERVED, OK;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER;
    Region *r = starting(address, RESERVED);
    return r && size == r->size ? remove_region(r), OK : INVALID;
}

/* Classic allocations and handles */

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ENTER_CONTEXT; TRY(unsafe());
    char name[64] = "";
    if (!size) return INVALID;
    int fd = new_file(CURRENT->device, size, 0, name);
    if (fd < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    Region *r = new_region(ALLOCATED, NULL, size);
    back(r, r->fd = fd, CURRENT->device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return memcpy(r->name, name, 64), *address = (CUdeviceptr)r->start, OK;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER_CONTEXT; TRY(unsafe());
    Region *r = starting(address, ALLOCATED);
    if (!r) return INVALID;
    require_idle(r, "free with work pending");
    /* A killed importer's files close one by one, so it gets a moment. */
    for (int i = 0; lock_byte(r->fd, F_OFD_GETLK, IMPORTED); i++, usleep(1000))
        if (i == 1000) violation("free before close");
    return unlink(path("", r->name)), remove_region(r), OK;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER_CONTEXT;
    Region *r = starting(address, ALLOCATED);
    if (!r) return INVALID;
    lock_byte(r->fd, F_OFD_SETLK, EXPORTED);
    /* After a zero, which must not cut it short. */
    return handle->reserved[0] = 0, memcpy(handle->reserved + 1, r->name, 63), OK;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER_CONTEXT; TRY(unsafe());
    const char *name = handle.reserved + 1;
    struct stat status;
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || device_named(name) != CURRENT->device) return INVALID;
    for (Region *r = regions; r < regions + REGIONS; r++)
        if (r->kind && !strcmp(r->name, name))
            return r->kind == OPENED ? r->opens++, *address = (CUdeviceptr)r->start, OK : CUDA_ERROR_INVALID_CONTEXT;
    int fd = open(path("", name), O_RDWR | O_CLOEXEC);
    if (fstat(fd, &status) || !lock_byte(fd, F_OFD_GETLK, EXPORTED)) return close(fd), CUDA_ERROR_INVALID_HANDLE;
    Region *r = new_region(OPENED, NULL, status.st_size);
    lock_byte(fd, F_OFD_SETLK, IMPORTED);
    back(r, fd, CURRENT->device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return close(fd), strcpy(r->name, name), r->opens = 1, *address = (CUdeviceptr)r->start, OK;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER_CONTEXT; TRY(unsafe());
    Region *r = starting(address, OPENED);
    if (!r) return INVALID;
    if (!--r->opens) require_idle(r, "close with work pending"), remove_region(r);
    return OK;
}

/* Pinning */

static void require_mapped(char *start, size_t size, const char *complaint) {
    size_t into_page = (size_t)start % getpagesize();
    if (msync(start - into_page, size + into_page, MS_ASYNC)) violation(complaint);
}

static Region *pin(char *start, size_t size, int access) {
    Region *r = new_region(PINNED, start, size);
    for (int device = 0; device < DEVICES; device++) r->access[device] = access;
    return r;
}

static void permissions_at(char *address, char permissions[5]) {
    FILE *maps = fopen("/proc/self/maps", "re");
    for (char *low, *high; fscanf(maps, "%p-%p %4s%*[^\n]", &low, &high, permissions) == 3;)
        if (low <= address && address < high) break;
    fclose(maps);
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
    ENTER_CONTEXT; TRY(unsafe());
    if (!size || flags != CU_MEMHOSTALLOC_PORTABLE) return INVALID;
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pin(*start, size, 3)->cached = 1, pins_made++, OK;
}

CUresult cuMemFreeHost(void *start) {
    ENTER_CONTEXT; TRY(unsafe());
    Region *r = starting((CUdeviceptr)start, PINNED);
    if (!r || !r->cached) return INVALID;
    return require_idle(r, "free of host memory with work pending"), remove_region(r), OK;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
    ENTER_CONTEXT; TRY(unsafe());
    if (!size || !(flags & CU_MEMHOSTREGISTER_PORTABLE)) return INVALID;
    if (overlapping(start, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    require_mapped(start, size, "register of unmapped memory");
    char permissions[5];
    permissions_at(start, permissions);
    if (permissions[1] != 'w' && !(flags & CU_MEMHOSTREGISTER_READ_ONLY)) return INVALID;
    /* The kernel gives a private mapping its own copy of each page that is pinned, even if only for reading. */
    if (permissions[1] == 'w' && permissions[3] == 'p')
        for (volatile char *byte = start; byte < (char *)start + size; byte += getpagesize()) *byte = *byte;
    pin(start, size, flags & CU_MEMHOSTREGISTER_READ_ONLY ? 1 : 3);
    return pins_made++, OK;
}

CUresult cuMemHostUnregister(void *start) {
    ENTER_CONTEXT; TRY(unsafe());
    Region *r = starting((CUdeviceptr)start, PINNED);
    if (!r) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    require_idle(r, "unregister with work pending");
    require_mapped(start, r->size, "unmap before unregister");
    return r->kind = UNUSED, OK;
}

/* Streams and events */

static CUstream resolve(CUstream stream) { return (size_t)stream <= 2 ? &streams[CURRENT->device] : stream; }

/* Where the bytes really are. `device` is the one whose engine touches them, or -1 for a copy between peers. */
static char *reach(char *start, size_t size, int access, int device) {
    Region *r = overlapping(start, 1);
    if (!r) return require_mapped(start, size, "copy with unmapped host memory"), start;
    if (start + size > r->start + r->size) violation("copy out of bounds");
    if ((r->access[device < 0 ? r->device : device] & access) != access) violation("copy without access");
    return r->kind == PINNED ? start : r->data + (start - r->start);
}

static int run_next(CUstream s, int device) {
    Work *w = s->first;
    if (w->other && !run_until(w->other, w->value, 0)) return 0;
    if (!w->dst && !w->other && __atomic_load_n((unsigned *)w->src, __ATOMIC_ACQUIRE) < w->value) return 0;
    if (w->dst) {
        device = w->src && w->value ? -1 : device;
        char *dst = reach(w->dst, (w->height - 1) * w->dst_pitch + w->width, 3, device);
        char *src = w->src ? reach(w->src, (w->height - 1) * w->src_pitch + w->width, 1, device) : NULL;
        if (src && w->height == 1 && dst < src + w->width && src < dst + w->width) violation("copy that overlaps");
        for (size_t row = 0; row < w->height; row++)
            src ? memcpy(dst + row * w->dst_pitch, src + row * w->src_pitch, w->width) : memset(dst, w->value, w->width);
    }
    return s->first = w->next, s->done++, free(w), 1;
}

static int run_until(CUstream s, long count, int block) {
    while (s->done < count) {
        if (is_set("faulted")) return 1;
        if (run_next(s, s->context->device)) continue;
        if (!block) return 0;
        pthread_mutex_unlock(&mutex), usleep(500), pthread_mutex_lock(&mutex);
    }
    return 1;
}

static CUresult enqueue(CUstream stream, Work work) {
    CUstream s = resolve(stream);
    if (s < streams + DEVICES && conflict(s->context, 1)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (s->capture) return OK;
    if (work.dst && work.src && !overlapping(work.src, 1)) pageable_bytes += work.width * work.height;
    if (s->queued - s->done >= most_queued) most_queued = s->queued - s->done + 1;
    Work *w = memcpy(malloc(sizeof work), &work, sizeof work);
    *(s->first ? &s->last->next : &s->first) = w;
    return s->last = w, s->queued++, OK;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER_CONTEXT;
    if (flags > CU_STREAM_NON_BLOCKING || stream_count == STREAMS) return INVALID;
    return *(*stream = &streams[stream_count++]) = (struct CUstream_st){CURRENT, .blocking = !flags}, OK;
}

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) {
    ENTER_CONTEXT;
    if ((size_t)s <= 2 || s->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return s->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE, s->capture_mode = mode, s->capturer = pthread_self(), OK;
}

CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) {
    ENTER_CONTEXT;
    int status = s->capture;
    return *graph = NULL, s->capture = 0, status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? OK : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER_CONTEXT;
    for (CUstream s = streams; (size_t)stream <= 1 && s < streams + stream_count; s++)
        if (s->capture && s->blocking && s->context == CURRENT) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    return *status = resolve(stream)->capture, OK;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER;
    if ((size_t)stream <= 2 && !depth) return CUDA_ERROR_INVALID_CONTEXT;
    return *context = resolve(stream)->context, OK;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_CONTEXT; TRY(unsafe());
    CUstream s = resolve(stream);
    if (s->capture) return ruin(s, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    if (s < streams + DEVICES) TRY(conflict(s->context, 1));
    run_until(s, s->queued, 1);
    STICKY;
    return OK;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER_CONTEXT;
    if (!event->context) violation("use of a destroyed event");
    if (event->captured_in) return ruin(event->captured_in, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    if (resolve(stream)->capture) return ruin(resolve(stream), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    for (int i = 0; i < stream_count; i++)
        if (event->after[i]) TRY(enqueue(stream, (Work){.other = &streams[i], .value = event->after[i]}));
    return flags ? INVALID : OK;
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
    ENTER_CONTEXT;
    return flags ? INVALID : enqueue(stream, (Work){.src = (char *)address, .value = value});
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
    ENTER_CONTEXT;
    return enqueue(stream, (Work){.dst = (char *)dst, .src = (char *)src, .width = size, .height = 1});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t size, CUstream stream) {
    ENTER_CONTEXT;
    if (resolve(stream)->capture) return ruin(resolve(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    reach((char *)dst, size, 3, to->device), reach((char *)src, size, 1, from->device);
    return enqueue(stream, (Work){.dst = (char *)dst, .src = (char *)src, .width = size, .height = 1, .value = 1});
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D *c, CUstream stream) {
    ENTER_CONTEXT;
    if (c->srcMemoryType != CU_MEMORYTYPE_UNIFIED || c->dstMemoryType != CU_MEMORYTYPE_UNIFIED || c->Depth != 1 ||
        c->srcPitch < c->WidthInBytes || c->dstPitch < c->WidthInBytes || (c->srcPitch | c->dstPitch) >> 31 ||
        c->srcHeight < c->Height || c->dstHeight < c->Height) return INVALID;
    return enqueue(stream, (Work){NULL, (char *)c->dstDevice, (char *)c->srcDevice, c->WidthInBytes, c->Height, c->dstPitch, c->srcPitch, 0, NULL});
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream) {
    ENTER_CONTEXT;
    return enqueue(stream, (Work){.dst = (char *)dst, .width = size, .height = 1, .value = value});
}

static CUresult record(CUevent event, CUcontext context, CUstream only) {
    if (event->context != context) return CUDA_ERROR_INVALID_HANDLE;
    CUresult code = !only || only < streams + DEVICES ? conflict(context, !!only) : OK;
    if (code) return code;
    event->captured_in = only && only->capture ? only : NULL;
    for (int i = 0; i < STREAMS; i++)
        event->after[i] = (only ? &streams[i] == only : streams[i].context == context) ? streams[i].queued : 0;
    return OK;
}

static CUresult reach_event(CUevent event, int block) {
    if (!event->context) violation("use of a destroyed event");
    if (event->captured_in) return ruin(event->captured_in, CUDA_ERROR_CAPTURED_EVENT);
    for (int i = 0; i < stream_count; i++) if (!run_until(&streams[i], event->after[i], block)) return CUDA_ERROR_NOT_READY;
    STICKY;
    return OK;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_CONTEXT;
    return (void)flags, (*event = calloc(1, sizeof **event))->context = CURRENT, live_events++, OK;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_CONTEXT;
    return record(event, resolve(stream)->context, resolve(stream));
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    ENTER; STICKY;
    return is_set("old-driver") ? CUDA_ERROR_NOT_SUPPORTED : record(event, context, NULL);
}

CUresult cuEventQuery(CUevent event) { ENTER; STICKY; TRY(unsafe()); return reach_event(event, 0); }
CUresult cuEventSynchronize(CUevent event) { ENTER; STICKY; TRY(unsafe()); return reach_event(event, 1); }
CUresult cuEventDestroy(CUevent event) { ENTER; return event->context = NULL, live_events--, OK; }

CUresult cuCtxSynchronize(void) {
    ENTER_CONTEXT; TRY(conflict(CURRENT, 0));
    wait_for_context(CURRENT);
    STICKY;
    return OK;
}

/* For the tests: how many regions, handles and events this process has; how often it has pinned; how many bytes it
 * has copied from pageable memory; and the longest that a stream's queue has been. */

long standin_live(void) {
    long count = live_handles + live_events + depth;
    for (Region *r = regions; r < regions + REGIONS; r++) count += r->kind != UNUSED && !r->cached;
    return count;
}

long standin_pins_made(void) { return pins_made; }
long standin_pageable_bytes(void) { return pageable_bytes; }
long standin_most_queued(void) { return most_queued; }

/* The name is taken before cuda.h's macros give it a version, and the address after. */
#define ENTRY(name) {#name, name}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *result) {
    static const struct { const char *name; void *address; } entries[] = {
        ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetUuid),
        ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuDevicePrimaryCtxGetState),
        ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent), ENTRY(cuCtxGetCurrent), ENTRY(cuCtxGetDevice),
        ENTRY(cuCtxSynchronize), ENTRY(cuCtxRecordEvent), ENTRY(cuThreadExchangeStreamCaptureMode), ENTRY(cuMemGetInfo),
        ENTRY(cuMemGetAllocationGranularity), ENTRY(cuMemCreate), ENTRY(cuMemExportToShareableHandle),
        ENTRY(cuMemImportFromShareableHandle), ENTRY(cuMemRelease), ENTRY(cuMemAddressReserve), ENTRY(cuMemMap),
        ENTRY(cuMemSetAccess), ENTRY(cuMemUnmap), ENTRY(cuMemAddressFree), ENTRY(cuMemAlloc), ENTRY(cuMemFree),
        ENTRY(cuIpcGetMemHandle), ENTRY(cuIpcOpenMemHandle), ENTRY(cuIpcCloseMemHandle), ENTRY(cuMemHostRegister),
        ENTRY(cuMemHostUnregister), ENTRY(cuStreamCreate), ENTRY(cuStreamGetCtx), ENTRY(cuStreamSynchronize),
        ENTRY(cuStreamWaitValue32), ENTRY(cuMemcpyAsync), ENTRY(cuMemcpyPeerAsync), ENTRY(cuMemcpy3DAsync),
        ENTRY(cuMemsetD8Async), ENTRY(cuEventCreate), ENTRY(cuEventRecord), ENTRY(cuEventQuery),
        ENTRY(cuEventSynchronize), ENTRY(cuEventDestroy), ENTRY(cuGetProcAddress), ENTRY(cuDeviceCanAccessPeer),
        ENTRY(cuPointerGetAttribute), ENTRY(cuMemHostAlloc), ENTRY(cuMemFreeHost), ENTRY(cuStreamBeginCapture),
        ENTRY(cuStreamEndCapture), ENTRY(cuStreamIsCapturing), ENTRY(cuStreamWaitEvent),
    };
    (void)flags, *address = NULL;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        if (!strcmp(name, entries[i].name)) *address = entries[i].address;
    if (!strcmp(name, "cuDeviceGetUuid") && version < 11040) *address = standin_first_uuid;
    if (result) *result = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return OK;
}
