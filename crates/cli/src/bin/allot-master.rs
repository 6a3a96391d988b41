//! The entry point of `allot-master`.

/// The master frees most memory on another thread than the one that allocated it. The system's
/// allocator is slow at that.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for four times this. Its default of 1000 keeps a burst's memory
/// resident.
const PURGE_DELAY_MILLIS: std::ffi::c_long = 100;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MILLIS);
    allot::daemon::master::main()
}
