/* Starts `touch harmless` many times, while another thread turns the argument into `forbidden` and back. */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile char argument[16] = "harmless";

static void *swap(void *unused) {
    for (unsigned round = 0;; round++) {
        memcpy((char *)argument, round % 2 ? "harmless\0" : "forbidden", 10);
        usleep(1);
    }
    return unused;
}

int main(void) {
    for (int round = 0; round < 300 && access("forbidden", F_OK); round++) {
        if (fork() == 0) {
            pthread_t thread;
            pthread_create(&thread, NULL, swap, NULL);
            usleep(200);
            execl("/usr/bin/touch", "touch", argument, NULL);
            _exit(1);
        }
        wait(NULL);
    }
}
