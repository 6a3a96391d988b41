//! The entry point of `allot-master`.

/// The master frees most of its memory on another thread than the one that took it, which the
/// system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    allot::daemon::master::main()
}
