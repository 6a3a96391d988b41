//! The entry point of `allot-agent`.

fn main() -> std::process::ExitCode {
    allot_agent::supervisor_main_if_requested();
    allot::daemon::agent::main()
}
