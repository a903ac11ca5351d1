// Takes the steps that its arguments name, in order, and fails if one does not go as it should.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/landlock.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

// Set once Landlock applies, after which opens, connects and signals must fail.
static int confined;

static void expect(int result)
{
    CHECK(confined ? result < 0 && (errno == EACCES || errno == EPERM) : result >= 0);
}

static void connect_to(int type, void *address, socklen_t length)
{
    int fd = socket(*(sa_family_t *)address, type, 0);
    expect(connect(fd, address, length));
    close(fd);
}

static void connect_ipv4(int type, const char *port)
{
    struct sockaddr_in address = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}};
    connect_to(type, &address, sizeof(address));
}

static void connect_ipv6(const char *port)
{
    struct sockaddr_in6 address = {AF_INET6, htons(atoi(port)), 0, IN6ADDR_LOOPBACK_INIT};
    connect_to(SOCK_STREAM, &address, sizeof(address));
}

static void connect_unix(const char *name)
{
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, name, sizeof(address.sun_path) - 1);
    if (name[0] == '@')
        address.sun_path[0] = 0;
    connect_to(SOCK_STREAM, &address, offsetof(struct sockaddr_un, sun_path) + strlen(name));
}

static void *exec(void *program)
{
    CHECK(execl(program, program, NULL) == 0);
    return NULL;
}

static void exec_from_thread(char *program)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, exec, program) == 0);
    pthread_join(thread, NULL);
}

// The child prints its id, and goes on once it has another parent.
static void become_orphan(void)
{
    pid_t parent = getpid();
    if (fork())
        exit(0);
    while (getppid() == parent)
        usleep(1000);
    dprintf(1, "%d", getpid());
}

// The parent prints the id that it knows the child by.
static void enter_pid_namespace(void)
{
    int status;
    CHECK(unshare(CLONE_NEWPID) == 0);
    pid_t child = fork();
    if (child) {
        dprintf(1, "%d", child);
        exit(wait(&status) != child || status);
    }
}

static int landlock_abi(void)
{
    return syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

static void confine(void)
{
    int abi = landlock_abi();
    // Files, the network and scopes. Older headers have no names for the last two.
    __u64 handled[] = {LANDLOCK_ACCESS_FS_WRITE_FILE, abi >= 4 ? 3 : 0, abi >= 6 ? 3 : 0};
    int ruleset = syscall(SYS_landlock_create_ruleset, handled, sizeof(handled), 0);
    CHECK(syscall(SYS_landlock_restrict_self, ruleset, 0) == 0);
    confined = 1;
}

static void reopen(int fd)
{
    char path[32];
    sprintf(path, "/proc/self/fd/%d", fd);
    CHECK(open(path, O_WRONLY) >= 0);
}

static void write_to_no_file(const char *file)
{
    int pair[2];
    CHECK(open(file, O_RDONLY) >= 0);
    CHECK(open(file, O_PATH | O_WRONLY) >= 0);
    reopen(memfd_create("memory", 0));
    CHECK(pipe(pair) == 0);
    reopen(pair[1]);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(syscall(SYS_pidfd_open, getpid(), 0) >= 0);
    CHECK(mmap(NULL, 4096, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    int segment = shmget(IPC_PRIVATE, 4096, 0600);
    CHECK(shmat(segment, NULL, 0) != (void *)-1);
    CHECK(shmctl(segment, IPC_RMID, NULL) == 0);
}

static void dump_core(void)
{
    int status;
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) == 0);
    if (!fork())
        abort();
    CHECK(wait(&status) > 0 && WCOREDUMP(status));
}

// Lays `merged` over the folder `lower`, and has the kernel copy a file up.
static void copy_up(const char *file)
{
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mkdir("top", 0700) == 0 && mount("tmpfs", "top", "tmpfs", 0, NULL) == 0);
    CHECK(mkdir("top/upper", 0700) == 0 && mkdir("top/work", 0700) == 0 && mkdir("merged", 0700) == 0);
    CHECK(mount("overlay", "merged", "overlay", 0, "lowerdir=lower,upperdir=top/upper,workdir=top/work") == 0);
    CHECK(chmod(file, 0600) == 0);
}

// Nothing listens on port 0, so each attempt is short.
static void flood(int count)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    while (count--)
        CHECK(connect(fd, (void *)&address, sizeof(address)) < 0 && errno == ECONNREFUSED);
}

int main(int count, char **words)
{
    for (char **word = words + 1; *word; word++) {
#define STEP(name) else if (strcmp(*word, name) == 0)
        if (strcmp(*word, "write") == 0) expect(open(*++word, O_WRONLY));
        STEP("tcp") connect_ipv4(SOCK_STREAM, *++word);
        STEP("tcp6") connect_ipv6(*++word);
        STEP("udp") connect_ipv4(SOCK_DGRAM, *++word);
        STEP("unix") connect_unix(*++word);
        STEP("signal-parent") expect(kill(getppid(), 0));
        STEP("inspect-parent") expect(syscall(SYS_get_robust_list, getppid(), &(void *){0}, &(size_t){0}));
        STEP("exec") exec(*++word);
        STEP("exec-from-thread") exec_from_thread(*++word);
        STEP("orphan") become_orphan();
        STEP("pid-namespace") enter_pid_namespace();
        STEP("landlock-abi") dprintf(1, "%d", landlock_abi());
        STEP("confine") confine();
        STEP("no-file") write_to_no_file(*++word);
        STEP("core") dump_core();
        STEP("copy-up") copy_up(*++word);
        STEP("flood") flood(atoi(*++word));
        else CHECK(!"a known step");
    }
    return 0;
}
