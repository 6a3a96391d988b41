//! Looks up one socket through sock_diag(7), at a cost that does not grow with their number.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc::{AF_INET, AF_INET6, IPPROTO_TCP, NLM_F_REQUEST, NLMSG_ERROR};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

use super::{Ends, PeerSocket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;

/// The sizes of `nlmsghdr` and `inet_diag_req_v2`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 56;
/// Where `nlmsghdr` has its type, and where the `inet_diag_msg` after it has its fields.
const TYPE_AT: usize = 4;
const STATE_AT: usize = HEADER_BYTES + 1;
const UID_AT: usize = HEADER_BYTES + 64;
const INODE_AT: usize = HEADER_BYTES + 68;

pub(super) fn find(ends: Ends) -> io::Result<PeerSocket> {
    let kernel = socket::socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        SockProtocol::NetlinkSockDiag,
    )?;
    // The kernel has answered by the time that this returns.
    socket::send(kernel.as_raw_fd(), &request(ends), MsgFlags::empty())?;
    let mut answer = [0; 512];
    let size = socket::recv(kernel.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    read(&answer[..size])
}

fn request(Ends { own, other }: Ends) -> Vec<u8> {
    let family = if own.0.is_ipv4() { AF_INET } else { AF_INET6 };
    let address = |ip| match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let fields: [&[u8]; _] = [
        &((HEADER_BYTES + REQUEST_BYTES) as u32).to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8], // No sequence number or sender.
        &[family as u8, IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4], // In any state.
        &own.1.to_be_bytes(),
        &other.1.to_be_bytes(),
        &address(own.0),
        &address(other.0),
        &[0; 4],    // Bound to no interface.
        &[0xff; 8], // With any cookie.
    ];
    fields.concat()
}

fn read(answer: &[u8]) -> io::Result<PeerSocket> {
    if i32::from(u16::from_ne_bytes(field(answer, TYPE_AT)?)) == NLMSG_ERROR {
        return match Errno::from_raw(-i32::from_ne_bytes(field(answer, HEADER_BYTES)?)) {
            Errno::ENOENT => Ok(PeerSocket::Absent),
            errno => Err(errno.into()),
        };
    }
    let [state] = field(answer, STATE_AT)?;
    // With no such connection, the kernel offers the listener that would take it.
    if state == TCP_LISTEN {
        return Ok(PeerSocket::Absent);
    }
    let uid = u32::from_ne_bytes(field(answer, UID_AT)?);
    let inode = u32::from_ne_bytes(field(answer, INODE_AT)?);
    Ok(PeerSocket::listed(state, uid, inode.into()))
}

fn field<const N: usize>(answer: &[u8], at: usize) -> io::Result<[u8; N]> {
    let bytes = answer.get(at..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or_else(|| io::Error::other("the kernel's answer is cut short"))
}
