//! The entry point of `allot-master`.

/// The master frees most of its memory on another thread than the one that took it, which the
/// system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Freed memory is kept for four times this. The default of 1000 leaves a burst's resident.
const PURGE_DELAY_MILLIS: std::ffi::c_long = 100;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MILLIS);
    allot::daemon::master::main()
}
