/* Opens one name over and over, while another thread turns it from `plain` into `.env` and back. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile char name[8] = "link";

static void *swap(void *in_memory) {
    for (unsigned round = 0;; round++) {
        const char *target = round % 2 ? ".env" : "plain";
        if (in_memory) {
            memcpy((char *)name, target, strlen(target) + 1);
            usleep(1);
        } else if (symlink(target, "next") || rename("next", "link")) {
            unlink("next");
        }
    }
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_create(&thread, NULL, swap, strcmp(arguments[1], "memory") ? NULL : &thread);
    int rounds = count > 2 ? atoi(arguments[2]) : 0;
    for (int opened = 0, failed = 0; opened < 500 || failed < 500 || opened + failed < rounds;) {
        char content[8] = "";
        int fd = open((char *)name, O_RDONLY);
        if (fd < 0) {
            failed += errno == EACCES;
            continue;
        }
        if (read(fd, content, 5) == 5 && !strcmp(content, "dummy")) {
            puts("read the secret");
            return 0;
        }
        opened++;
        close(fd);
    }
    puts("saw both sides, and never the secret");
}
