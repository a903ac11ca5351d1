// The few kernel types that the probes read. The loader finds each field's real offset in the kernel's BTF.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32, __wsum;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_tracing.h>

enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_RINGBUF = 27 };
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };
enum { TCP_SYN_SENT = 2, TCP_CLOSE = 7 };
enum { SIGURG = 23, SIGIO = 29 };

#define BPF_ANY 0
#define CLONE_THREAD 0x10000
#define FMODE_WRITE 2
#define SB_NOUSER (1U << 31)
#define SOCK_DGRAM 2

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
    unsigned int inum;
};

struct pid_namespace {
    struct ns_common ns;
};

struct upid {
    int nr;
    struct pid_namespace *ns;
};

struct pid {
    unsigned int level;
    struct upid numbers[1];
};

struct super_block {
    unsigned long s_flags;
};

struct inode {
    unsigned long i_ino;
    struct super_block *i_sb;
};

struct qstr {
    const unsigned char *name;
};

struct dentry {
    struct qstr d_name;
};

struct path {
    struct dentry *dentry;
};

struct file {
    unsigned int f_mode;
    struct inode *f_inode;
    struct path f_path;
};

struct mm_struct {
    struct file *exe_file;
};

struct task_struct {
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct mm_struct *mm;
    const struct cred *cred;
    const struct cred *real_cred;
    struct nameidata *nameidata;
    char comm[16];
};

struct linux_binprm {
    const char *filename;
};

struct in6_addr {
    __u8 bytes[16];
};

struct sock_common {
    unsigned short skc_family;
    __be16 skc_dport;
    __be32 skc_daddr;
    struct in6_addr skc_v6_daddr;
};

struct sock {
    struct sock_common __sk_common;
    __u8 sk_kern_sock : 1;
};

struct socket {
    short type;
};

struct sockaddr_un {
    unsigned short sun_family;
};

struct unix_address {
    int len;
    struct sockaddr_un name[1];
};

struct unix_sock {
    struct unix_address *addr;
};

struct landlock_blockers {
    __u32 access;
};

#pragma clang attribute pop
