//! Runs a function in a helper process that shares this one's memory and descriptors.
//!
//! A thread would not do: only a single-threaded process may enter a user namespace, and it can
//! never leave it again.

use std::ffi::c_void;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::host::process;

const STACK_BYTES: usize = 256 * 1024;

/// Blocks the calling thread. Descriptors that `work` opens stay open, and namespaces that it
/// enters do not affect the caller. `work` must not start a thread or recurse.
pub(crate) fn in_helper<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    extern "C" fn enter(call: *mut c_void) -> i32 {
        // SAFETY: this is the pointer to `call` below, whose thread waits until the helper ends.
        let call = unsafe { &mut *call.cast::<&mut dyn FnMut()>() };
        catch_unwind(AssertUnwindSafe(call)).map_or(1, |()| 0)
    }

    let mut work = Some(work);
    let mut outcome = None;
    let mut call: &mut dyn FnMut() = &mut || outcome = work.take().map(|work| work());
    let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // Block all signals, so that the helper cannot die while it holds a lock in the shared memory.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the stack is aligned and otherwise unused. This thread is stopped until the helper
    // has ended, so the helper has this thread's locals to itself and stands in for it.
    let pid =
        Errno::result(unsafe { libc::clone(enter, top.cast(), flags, (&raw mut call).cast()) });
    mask.thread_set_mask()?;
    process::wait(pid?, 0);
    outcome.unwrap_or_else(|| Err(io::Error::other("a helper process died")))
}
