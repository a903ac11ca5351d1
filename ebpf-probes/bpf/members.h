// Which tasks belong to the session, and the records that tell of them.
#pragma once

#include "kernel.h"

// The layout and the numbers are shared with src/event.rs.
enum kind { EXEC, CONNECT, WRITE, DENIED_FILE, DENIED_NETWORK, DENIED_TRACE, DENIED_SIGNAL, DENIED_SOCKET };

struct record {
    __u32 kind;
    __u32 pid;
    // An inode, or Landlock's access rights.
    __u64 number;
    __u64 length;
    // A name with no terminator, or a socket address.
    __u8 data[1024];
};

// The inode of the supervisor's PID namespace, which the loader fills in.
const volatile __u32 pid_namespace = 0;

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4 << 20);
} records SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} lost SEC(".maps");

// The thread whose next child is the root, or zero.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} launcher SEC(".maps");

// From a task's address to the depth of the supervisor's PID namespace. A thread that execs changes its id, but not
// its address.
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 1 << 16);
    __type(key, __u64);
    __type(value, __u32);
} members SEC(".maps");

static __always_inline void *only_entry(void *array)
{
    __u32 first = 0;
    return bpf_map_lookup_elem(array, &first);
}

static __always_inline void count_loss(void)
{
    __u64 *count = only_entry(&lost);
    if (count)
        __sync_fetch_and_add(count, 1);
}

static __always_inline struct task_struct *current_task(void)
{
    return (struct task_struct *)bpf_get_current_task();
}

// Null if the current task is outside the session.
static __always_inline __u32 *membership(void)
{
    __u64 task = bpf_get_current_task();
    return bpf_map_lookup_elem(&members, &task);
}

static __always_inline struct upid *id_at(struct pid *pid, __u32 depth)
{
    return (void *)pid + bpf_core_field_offset(pid->numbers) + depth * bpf_core_type_size(struct upid);
}

// Null if there is nothing to report, or no room. Otherwise the caller must `finish` it.
static __always_inline struct record *begin(enum kind kind, __u64 number)
{
    __u32 *depth = membership();
    if (!depth)
        return 0;
    struct record *record = bpf_ringbuf_reserve(&records, sizeof(*record), 0);
    if (!record) {
        count_loss();
        return 0;
    }
    struct task_struct *task = current_task();
    struct upid *id = id_at(BPF_CORE_READ(task, group_leader, thread_pid), *depth);
    record->kind = kind;
    record->pid = BPF_CORE_READ(id, nr);
    record->number = number;
    return record;
}

static __always_inline int finish(struct record *record, long length)
{
    record->length = length > 0 ? length : 0;
    bpf_ringbuf_submit(record, 0);
    return 0;
}

static __always_inline int report_name(enum kind kind, __u64 number, const void *name)
{
    struct record *record = begin(kind, number);
    return record ? finish(record, bpf_probe_read_kernel_str(record->data, sizeof(record->data), name) - 1) : 0;
}

static __always_inline int report_address(enum kind kind, __u64 number, const void *address, __u64 length)
{
    struct record *record = begin(kind, number);
    if (!record)
        return 0;
    // No socket address is longer than 128 bytes, and the verifier needs a bound.
    length &= 0xff;
    return finish(record, bpf_probe_read_kernel(record->data, length, address) ? 0 : length);
}

// The mark of the launcher if that is the current thread, or null.
static __always_inline __u32 *launcher_mark(__u32 *depth)
{
    __u32 *mark = only_entry(&launcher);
    if (!mark || !*mark)
        return 0;
    struct task_struct *task = current_task();
    struct pid *pid = BPF_CORE_READ(task, thread_pid);
    *depth = BPF_CORE_READ(pid, level);
    struct upid *id = id_at(pid, *depth);
    return BPF_CORE_READ(id, ns, ns.inum) == pid_namespace && BPF_CORE_READ(id, nr) == *mark ? mark : 0;
}

// Unlike sched_process_fork, this also fires for the workers of io_uring.
SEC("tp_btf/task_newtask")
int BPF_PROG(task_new, struct task_struct *child, __u64 flags)
{
    __u64 task = (__u64)child;
    __u32 depth = 0, *inherited = membership(), *mark;
    if (inherited) {
        depth = *inherited;
    } else if (!(flags & CLONE_THREAD) && (mark = launcher_mark(&depth))) {
        *mark = 0;
    } else {
        // In case the exit of the last task at this address was missed.
        if (bpf_map_lookup_elem(&members, &task))
            bpf_map_delete_elem(&members, &task);
        return 0;
    }
    if (bpf_map_update_elem(&members, &task, &depth, BPF_ANY))
        count_loss();
    return 0;
}

SEC("tp_btf/sched_process_exit")
int BPF_PROG(task_exit)
{
    __u64 task = bpf_get_current_task();
    __u32 depth, *mark = launcher_mark(&depth);
    if (mark)
        *mark = 0;
    if (membership())
        bpf_map_delete_elem(&members, &task);
    return 0;
}
