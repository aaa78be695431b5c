/* Preloaded, this makes the C library answer as the kernel that OTHER_KERNEL names would. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))
#define COLLAPSE 25

static int is(const char *kernel) {
    const char *chosen = getenv("OTHER_KERNEL");
    return chosen && strstr(chosen, kernel);
}

static int fail(int code) {
    errno = code;
    return -1;
}

long sysconf(int name) { return name == _SC_PAGESIZE && is("64k") ? 65536 : REAL(sysconf)(name); }

int madvise(void *address, size_t size, int advice) {
    if (is("gvisor") && advice == MADV_REMOVE) return fail(ENOSYS);
    if (is("gvisor") && advice > MADV_DODUMP) return fail(EINVAL);
    /* A range that holds no whole huge page has nothing to collapse, which counts as success. */
    if (is("64k") && advice == COLLAPSE) return size < 512 << 20 ? 0 : fail(EINVAL);
    return REAL(madvise)(address, size, advice);
}

/* Its whole sandbox hangs when such a watch on an overlay file system fires. */
int inotify_add_watch(int fd, const char *path, uint32_t mask) {
    if (is("gvisor") && mask & IN_ONESHOT) abort();
    return REAL(inotify_add_watch)(fd, path, mask);
}

static int without_holes(int result, struct stat64 *status) {
    if (!result && is("gvisor")) status->st_blocks = (status->st_size + 511) / 512;
    return result;
}

int fstat64(int fd, struct stat64 *status) { return without_holes(REAL(fstat64)(fd, status), status); }

/* A program that was built before glibc 2.33 calls this one instead. */
int __fxstat64(int version, int fd, struct stat64 *status) { return fstat64(fd, status); }

int fcntl64(int fd, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (is("gvisor") && command == F_SETLEASE) return fail(EINVAL);
    if (is("no-ofd") && command >= F_OFD_GETLK && command <= F_OFD_SETLKW) return fail(EINVAL);
    return REAL(fcntl64)(fd, command, argument);
}

int fcntl(int fd, int command, ...) __attribute__((alias("fcntl64")));
