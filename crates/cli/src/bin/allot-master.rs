//! The entry point of `allot-master`.

/// The master frees most of its memory on another thread than the one that took it, which the
/// system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long freed memory is kept for reuse. With the default of a second, a burst's stays resident.
const KEEP_FREED_MILLIS: std::ffi::c_long = 100;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, KEEP_FREED_MILLIS);
    allot::daemon::master::main()
}
