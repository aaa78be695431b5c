/* What Cython cannot spell: atomics, fault points, and the system calls that need macros. */

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "an atomic that needs a lock does not work between processes");

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the store's formats are little-endian");

/* Old C libraries lack these names. */
enum { OFD_GETLK = 36, OFD_SETLK = 37, OFD_SETLKW = 38 };

/* Words of shared memory. The orders are sequentially consistent, unless the name says otherwise. */
#define WORD(address) ((_Atomic uint64_t *)(address))
#define load(address) atomic_load_explicit(WORD(address), memory_order_seq_cst)
#define store_release(address, value) atomic_store_explicit(WORD(address), value, memory_order_release)
#define exchange(address, value) atomic_exchange_explicit(WORD(address), value, memory_order_seq_cst)
#define fetch_add(address, value) atomic_fetch_add_explicit(WORD(address), value, memory_order_seq_cst)
#define fetch_or(address, value) atomic_fetch_or_explicit(WORD(address), value, memory_order_seq_cst)
#define acquire_release_fence() atomic_thread_fence(memory_order_acq_rel)
#define sequential_fence() atomic_thread_fence(memory_order_seq_cst)

static inline int compare_and_swap(uint64_t *address, uint64_t expected, uint64_t value) {
    return atomic_compare_exchange_strong_explicit(
        WORD(address), &expected, value, memory_order_seq_cst, memory_order_seq_cst);
}

#define load_32(address) atomic_load_explicit((_Atomic uint32_t *)(address), memory_order_seq_cst)

static inline int compare_and_swap_32(uint32_t *address, uint32_t expected, uint32_t value) {
    return atomic_compare_exchange_strong((_Atomic uint32_t *)address, &expected, value);
}

static inline void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* In a build for tests, the process sends itself a signal at the chosen step. Otherwise a step is no code at all. */
#ifdef SHMARRAY_FAULT_POINTS
__attribute__((visibility("default"))) long shmarray_steps_left = -1, shmarray_signal;
#define step() ((void)(shmarray_steps_left >= 0 && !shmarray_steps_left-- && raise((int)shmarray_signal)))
#else
#define step() ((void)0)
#endif

static inline double clock_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Whether the number differs from the one that this thread has passed before. */
static inline int has_changed_here(long number) {
    static _Thread_local long last;
    return number != last ? (last = number, 1) : 0;
}

/* A futex is 32 bits wide. */
#define low_half(address) ((uint32_t *)(address))

static inline long futex_wait(uint32_t *word, uint32_t seen, double seconds) {
    if (seconds > INT_MAX) return syscall(SYS_futex, word, 0, seen, NULL);
    if (!(seconds > 0)) seconds = 0;
    struct timespec timeout = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    return syscall(SYS_futex, word, 0, seen, &timeout);
}

static inline long futex_wake(uint32_t *word) { return syscall(SYS_futex, word, 1, INT_MAX); }

/* FUTEX_WAKE_OP, so that no kill can come between the change and the wake. */
static inline long futex_change_and_wake(uint32_t *word, int operation, int operand) {
    return syscall(SYS_futex, word, 5, INT_MAX, NULL, word, operation << 28 | operand << 12);
}
#define futex_add_and_wake(word, operand) futex_change_and_wake(word, 1, operand)
#define futex_or_and_wake(word, operand) futex_change_and_wake(word, 2, operand)

enum { MOST_ENCLOSED = 4 };

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MOST_ENCLOSED * sizeof(int))];
} Rights;

static inline ssize_t send_packet(int fd, void *data, size_t size, int enclosed) {
    Rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){data, size}, .msg_iovlen = 1};
    if (enclosed >= 0) {
        memcpy(CMSG_DATA(&rights.header), &enclosed, sizeof(int));
        message.msg_control = &rights, message.msg_controllen = CMSG_SPACE(sizeof(int));
    }
    return sendmsg(fd, &message, MSG_NOSIGNAL);
}

/* `enclosed` gets the descriptors, and `count` their number. With EMFILE, some of them were lost. */
static inline ssize_t receive_packet(int fd, void *data, size_t size, int *enclosed, int *count) {
    Rights rights;
    struct msghdr message = {
        .msg_iov = &(struct iovec){data, size}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights
    };
    ssize_t received = recvmsg(fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *count = 0;
    if (received >= 0 && CMSG_FIRSTHDR(&message) && rights.header.cmsg_type == SCM_RIGHTS) {
        *count = (int)((rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int));
        memcpy(enclosed, CMSG_DATA(&rights.header), (size_t)*count * sizeof(int));
    }
    return received >= 0 && message.msg_flags & MSG_CTRUNC ? (errno = EMFILE, -1) : received;
}
