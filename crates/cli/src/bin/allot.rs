//! The entry point of `allot`.

fn main() -> std::process::ExitCode {
    allot_agent::supervisor_main_if_requested();
    allot::client::main()
}
