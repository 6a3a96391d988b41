//! The seccomp filter for contained tasks.
//!
//! Keyring calls are refused, because a Unix user's keyrings are shared across namespaces. A task
//! whose user owns its cgroup is also refused cgroup namespaces and `CLONE_INTO_CGROUP`, with which
//! it could get around the read-only cgroup mounts.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, sock_filter};
use nix::errno::Errno;

/// One set of system call numbers that programs on this machine can use.
struct Abi {
    /// `AUDIT_ARCH_*`.
    arch: u32,
    /// `add_key`, `request_key` and `keyctl`.
    keyring: [u32; 3],
    clone: u32,
    unshare: u32,
}

const fn native(arch: u32) -> Abi {
    let keyring = [libc::SYS_add_key as u32, libc::SYS_request_key as u32, libc::SYS_keyctl as u32];
    Abi { arch, keyring, clone: libc::SYS_clone as u32, unshare: libc::SYS_unshare as u32 }
}

const I386: Abi = Abi { arch: 0x4000_0003, keyring: [286, 287, 288], clone: 120, unshare: 310 };
const ARM: Abi = Abi { arch: 0x4000_0028, keyring: [309, 310, 311], clone: 120, unshare: 337 };
const ABIS: &[Abi] = match () {
    () if cfg!(target_endian = "big") => &[],
    () if cfg!(target_arch = "x86_64") => &[native(0xC000_003E), I386],
    () if cfg!(target_arch = "aarch64") => &[native(0xC000_00B7), ARM],
    () if cfg!(target_arch = "riscv64") => &[native(0xC000_00F3)],
    () if cfg!(target_arch = "powerpc64") => &[native(0xC000_0015)],
    () if cfg!(target_arch = "x86") => &[I386],
    () if cfg!(target_arch = "arm") => &[ARM],
    () => &[],
};
const CLONE3: u32 = 435;
/// x32 programs call by x86-64's numbers with this bit set.
const X32: u32 = 0x4000_0000;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

pub(super) struct Filter(Vec<sock_filter>);

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

fn skip_unless(value: u32, count: usize) -> sock_filter {
    instruction(BPF_JMP | BPF_JEQ, value, 0, count as u8)
}

fn refuse(errno: i32) -> sock_filter {
    instruction(BPF_RET, SECCOMP_RET_ERRNO | errno as u32, 0, 0)
}

impl Filter {
    pub fn new(owns_cgroup: bool) -> Self {
        let allow = instruction(BPF_RET, SECCOMP_RET_ALLOW, 0, 0);
        let mut program = vec![load(ARCH)];
        for abi in ABIS {
            let mut rules = vec![load(NUMBER), instruction(BPF_ALU | BPF_AND, !X32, 0, 0)];
            // A filter cannot inspect the flags of `clone3`. On ENOSYS, libc falls back on `clone`.
            for number in abi.keyring.into_iter().chain(owns_cgroup.then_some(CLONE3)) {
                rules.extend([skip_unless(number, 1), refuse(libc::ENOSYS)]);
            }
            for number in [abi.clone, abi.unshare].into_iter().filter(|_| owns_cgroup) {
                let asks = instruction(BPF_JMP | BPF_JSET, libc::CLONE_NEWCGROUP as u32, 0, 1);
                let rule = [load(FIRST_ARGUMENT), asks, refuse(libc::EPERM), allow];
                rules.push(skip_unless(number, rule.len()));
                rules.extend(rule);
            }
            rules.push(allow);
            program.push(skip_unless(abi.arch, rules.len()));
            program.extend(rules);
        }
        program.push(refuse(libc::ENOSYS));
        Self(program)
    }

    /// Needs `no_new_privs`. It makes only a system call, so a forked child may call it.
    pub fn install(&self) -> nix::Result<()> {
        if ABIS.is_empty() {
            return Err(Errno::EOPNOTSUPP);
        }
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // Before Linux 5.16, a filter otherwise turns on mitigations that slow the task down.
        let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the kernel only reads the program, which outlives the call.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        })
        .map(drop)
    }
}
