//! The entry point of `allot-master`.

fn main() -> std::process::ExitCode {
    allot_agent::supervisor_main_if_requested();
    allot::daemon::master::main()
}
