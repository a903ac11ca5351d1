/* connect_race OPEN CLOSED: connects to one loopback port while another thread rewrites it to the other. */
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static volatile struct sockaddr_in address;
static in_port_t ports[2];

static void *rewrite(void *unused) {
    for (unsigned turn = 0;; turn++) address.sin_port = ports[turn / 64 % 2];
    return unused;
}

int main(int count, char **words) {
    for (int index = 1; index < count; index++) ports[index - 1] = htons(atoi(words[index]));
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    pthread_t thread;
    pthread_create(&thread, 0, rewrite, 0);
    for (int round = 0; round < 500; round++) {
        char byte = 0;
        int client = socket(AF_INET, SOCK_STREAM, 0);
        if (!connect(client, (struct sockaddr *)&address, sizeof address) && write(client, &byte, 1) == 1)
            (void)!read(client, &byte, 1);
        close(client);
    }
}
