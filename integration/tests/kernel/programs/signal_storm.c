/* Makes, moves and removes files while a child and a timer send signals. No call may fail, or happen twice. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) ((call) < 0 ? (perror(#call), exit(1)) : (void)0)

static volatile sig_atomic_t signals;

static void count(int number) { signals++; }

int main(int words, char **arguments) {
    /* With no SA_RESTART. */
    struct sigaction action = {.sa_handler = count};
    struct itimerval often = {{0, 2000}, {0, 2000}};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGALRM, &action, NULL);
    pid_t parent = getpid(), child = fork();
    while (child == 0) {
        if (kill(parent, SIGUSR1))
            return 0;
        usleep(50);
    }
    setitimer(ITIMER_REAL, &often, NULL);
    for (int round = 0, rounds = atoi(arguments[1]), fd; round < rounds || signals < rounds; round++) {
        MUST(mkdir("folder", 0700));
        MUST(fd = open("folder/new", O_WRONLY | O_CREAT | O_EXCL, 0600));
        MUST(3 - fd);
        MUST(close(fd));
        MUST(rename("folder/new", "moved"));
        MUST(unlink("moved"));
        MUST(rmdir("folder"));
    }
    kill(child, SIGKILL);
    puts("each call happened once");
}
