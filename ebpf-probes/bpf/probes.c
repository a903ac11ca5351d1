// What the members of a session do. The probes only watch: each returns zero.

#include "members.h"

// The kernel keeps tracing and LSM programs for licences that are compatible with the GPL.
char LICENSE[] SEC("license") = "Dual MIT/GPL";

SEC("tp_btf/sched_process_exec")
int BPF_PROG(exec, struct task_struct *task, int old_pid, struct linux_binprm *program)
{
    return report_name(EXEC, BPF_CORE_READ(task, mm, exe_file, f_inode, i_ino), BPF_CORE_READ(program, filename));
}

// Only a call that may sleep takes a socket from CLOSE to SYN_SENT, so this is never a softirq on a member's stack.
// It comes after every LSM, and also sees Fast Open, which needs no `connect`.
SEC("tp_btf/inet_sock_set_state")
int BPF_PROG(tcp_connect, struct sock *sock, int from, int to)
{
    if (from != TCP_CLOSE || to != TCP_SYN_SENT || BPF_CORE_READ_BITFIELD_PROBED(sock, sk_kern_sock))
        return 0;
    struct {
        __u16 family;
        __be16 port;
        __be32 ipv4;
        __u8 ipv6[16];
    } address = {BPF_CORE_READ(sock, __sk_common.skc_family), BPF_CORE_READ(sock, __sk_common.skc_dport)};
    if (address.family == AF_INET)
        address.ipv4 = BPF_CORE_READ(sock, __sk_common.skc_daddr);
    else if (bpf_core_field_exists(sock->__sk_common.skc_v6_daddr))
        bpf_core_read(address.ipv6, sizeof(address.ipv6), &sock->__sk_common.skc_v6_daddr);
    return report_address(CONNECT, 0, &address, sizeof(address));
}

static __always_inline int report_datagram(struct socket *socket, const void *address, int length)
{
    __u16 family = 0;
    bpf_probe_read_kernel(&family, sizeof(family), address);
    if (BPF_CORE_READ(socket, type) != SOCK_DGRAM || (family != AF_INET && family != AF_INET6))
        return 0;
    return report_address(CONNECT, 0, address, length);
}

SEC("lsm/socket_connect")
int BPF_PROG(udp_lsm, struct socket *socket, void *address, int length)
{
    return report_datagram(socket, address, length);
}

SEC("fexit/security_socket_connect")
int BPF_PROG(udp_fexit, struct socket *socket, void *address, int length, int refusal)
{
    return refusal ? 0 : report_datagram(socket, address, length);
}

static __always_inline int report_listener(enum kind kind, struct sock *listener)
{
    struct unix_sock *sock = (void *)listener;
    struct unix_address *address = BPF_CORE_READ(sock, addr);
    return report_address(kind, 0, (void *)address + bpf_core_field_offset(address->name), BPF_CORE_READ(address, len));
}

// Not socket_connect, because Landlock judges a Unix socket only after that.
SEC("lsm/unix_stream_connect")
int BPF_PROG(unix_lsm, struct sock *sock, struct sock *listener)
{
    return report_listener(CONNECT, listener);
}

SEC("fexit/security_unix_stream_connect")
int BPF_PROG(unix_fexit, struct sock *sock, struct sock *listener, struct sock *accepted, int refusal)
{
    return refusal ? 0 : report_listener(CONNECT, listener);
}

static __always_inline int report_write(struct file *file)
{
    if (!(file->f_mode & FMODE_WRITE) || !membership())
        return 0;
    // The kernel opens files for itself with borrowed credentials (overlayfs, a core dump) or with no lookup (a pidfd).
    struct task_struct *task = current_task();
    if (BPF_CORE_READ(task, cred) != BPF_CORE_READ(task, real_cred) || !BPF_CORE_READ(task, nameidata))
        return 0;
    // A pipe or a memfd that is opened again through /proc is no file on any mount.
    if (BPF_CORE_READ(file, f_inode, i_sb, s_flags) & SB_NOUSER)
        return 0;
    struct record *record = begin(WRITE, BPF_CORE_READ(file, f_inode, i_ino));
    if (!record)
        return 0;
    long size = bpf_d_path(&file->f_path, (char *)record->data, sizeof(record->data));
    if (size < 0) {
        const void *name = BPF_CORE_READ(file, f_path.dentry, d_name.name);
        size = bpf_probe_read_kernel_str(record->data, sizeof(record->data), name);
    }
    return finish(record, size - 1);
}

SEC("lsm/file_open")
int BPF_PROG(write_lsm, struct file *file)
{
    return report_write(file);
}

SEC("fexit/security_file_open")
int BPF_PROG(write_fexit, struct file *file, int refusal)
{
    return refusal ? 0 : report_write(file);
}

// Each of Landlock's tracepoints starts with these.
#define DENIAL void *hierarchy, __u8 same_exec, __u8 logged

SEC("tp_btf/landlock_deny_access_fs")
int BPF_PROG(denied_file, DENIAL, struct landlock_blockers *blockers, struct path *path, const char *name)
{
    return report_name(DENIED_FILE, BPF_CORE_READ(blockers, access), name);
}

SEC("tp_btf/landlock_deny_access_net")
int BPF_PROG(denied_network, DENIAL, struct landlock_blockers *blockers, struct sock *sock, __u16 family,
             void *address, int length)
{
    return report_address(DENIED_NETWORK, BPF_CORE_READ(blockers, access), address, length);
}

SEC("tp_btf/landlock_deny_ptrace")
int BPF_PROG(denied_trace, DENIAL, __u64 domain, struct task_struct *target)
{
    return report_name(DENIED_TRACE, 0, target->comm);
}

SEC("tp_btf/landlock_deny_scope_signal")
int BPF_PROG(denied_signal, DENIAL, __u64 domain, struct task_struct *target, int signal)
{
    // These are sent for a descriptor's owner, from whichever task or softirq made it ready.
    return signal == SIGIO || signal == SIGURG ? 0 : report_name(DENIED_SIGNAL, 0, target->comm);
}

SEC("tp_btf/landlock_deny_scope_abstract_unix_socket")
int BPF_PROG(denied_socket, DENIAL, __u64 domain, struct sock *listener)
{
    return report_listener(DENIED_SOCKET, listener);
}
