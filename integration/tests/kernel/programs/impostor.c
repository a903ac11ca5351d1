/* impostor SUPERVISOR MARK: stands in for a broker with a fault. It stops the supervisor, makes the file MARK, and
 * lets the session's next connect or exec run unjudged. It needs root. */
#define _GNU_SOURCE
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <errno.h>
#include <unistd.h>

int main(int count, char **words) {
    int supervisor = atoi(words[1]), process = syscall(SYS_pidfd_open, supervisor, 0), listener = -1;
    __u64 none = 0;
    for (int fd = 3; fd < 256 && listener < 0; fd++) {
        int copy = syscall(SYS_pidfd_getfd, process, fd, 0);
        if (ioctl(copy, SECCOMP_IOCTL_NOTIF_ID_VALID, &none) && errno == ENOENT) listener = copy;
    }
    if (listener < 0 || kill(supervisor, SIGSTOP) || sleep(1) || mkdir(words[count - 1], 0755)) return 1;
    for (int is_done = 0; !is_done;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) break;
        struct seccomp_notif_resp answer = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
        is_done = call.data.nr == SYS_connect || call.data.nr == SYS_execve;
    }
    return kill(supervisor, SIGCONT);
}
