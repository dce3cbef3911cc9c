/* Preloaded into PostgreSQL, it makes each flush to the disk take MICROSECONDS longer. The compiler is given that. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int flush_slowly(long call, int descriptor) {
    struct timespec left = {.tv_sec = MICROSECONDS / 1000000, .tv_nsec = MICROSECONDS % 1000000 * 1000L};
    prctl(PR_SET_TIMERSLACK, 1); /* Or the kernel may add 50 µs. */
    while (nanosleep(&left, &left) && errno == EINTR) continue;
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return flush_slowly(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return flush_slowly(SYS_fdatasync, descriptor); }
