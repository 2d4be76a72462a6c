# cython: language_level=3
"""Asking whether files are unchanged, without the cost of making Python's `stat_result`."""

from libc.stdint cimport int64_t

cdef extern from *:
    """
    #if defined(__linux__) && defined(__LP64__) && (defined(__x86_64__) || defined(__aarch64__))
    #define BK_CAN_ASK
    #include <fcntl.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #endif

    static int is_as_it_was(const char *path, int64_t size, int64_t nanoseconds) {
    #ifdef BK_CAN_ASK
        struct stat found;
        /* A call of stat() would tie a wheel to glibc 2.33. */
        return !syscall(SYS_newfstatat, AT_FDCWD, path, &found, 0) && found.st_size == size
            && found.st_mtim.tv_sec * 1000000000LL + found.st_mtim.tv_nsec == nanoseconds;
    #else
        return 0;
    #endif
    }
    """
    bint is_as_it_was(const char *path, int64_t size, int64_t nanoseconds) noexcept nogil


def checked(opened, number):
    """`_token_files.checked_by_python`. Unless a file is surely unchanged, its `check` decides."""
    tokens, file, stamp = <tuple?>opened(number)
    if file is None:
        return tokens
    cdef const char *path = <bytes?>stamp[0]
    cdef int64_t size = stamp[1], nanoseconds = stamp[2]
    cdef bint same
    with nogil:
        same = is_as_it_was(path, size, nanoseconds)
    if not same:
        file.check()
    return tokens
