//! Turns the supervisor's facts about a task's end into a state, a reason and a message.

use std::time::Duration;

use allot_model::units::format_size_rounded;
use allot_model::{Outcome, Reason, TaskId, TaskState, TaskStatus, Time};
use nix::sys::signal::Signal;

use crate::formats::{Cause, End};

/// What the agent knows about the task, and the supervisor does not.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub started: bool,
    /// The machine has rebooted since the launch, and may have lost files that were not synced.
    pub rebooted: bool,
}

pub(super) fn status(task: TaskId, end: &End, context: Context) -> TaskStatus {
    let exit = match (end.exit_code, end.signal) {
        (Some(code), _) => format!("exited with code {code}"),
        (None, Some(number)) => match Signal::try_from(number) {
            Ok(signal) => format!("ended by {signal}"),
            Err(_) => format!("ended by signal {number}"),
        },
        (None, None) if end.adopted => "ended with an unknown exit status".into(),
        (None, None) => "never started".into(),
    };
    let lost = |why: &str| (Outcome::Lost, Some(Reason::AgentRestarted), why.to_string());
    let (outcome, reason, mut message) = match end.cause() {
        Cause::Exited if end.oom_kills > 0 => {
            (Outcome::Failed, Some(Reason::OutOfMemory), out_of_memory(end, &exit))
        }
        Cause::Exited if end.adopted => {
            lost("it ran to its end, but its exit status is unknown: its supervisor had died")
        }
        Cause::Exited if end.exit_code == Some(0) && !end.output_error.is_empty() => {
            (Outcome::Failed, Some(Reason::OutputFailed), exit)
        }
        Cause::Exited if end.exit_code == Some(0) => {
            (Outcome::Finished, Some(Reason::Exited), exit)
        }
        Cause::Exited if end.signal.is_some() => (Outcome::Failed, Some(Reason::Signalled), exit),
        Cause::Exited => (Outcome::Failed, Some(Reason::Exited), exit),
        // The master fills in the reason, because only it knows who asked for the kill.
        Cause::Killed => (Outcome::Killed, None, format!("killed on request; the command {exit}")),
        Cause::TimeLimit => {
            let why = format!("it ran past its time limit; the command {exit}");
            (Outcome::Failed, Some(Reason::TimeLimit), why)
        }
        Cause::DiskLimit => (Outcome::Failed, Some(Reason::DiskLimit), end.message.clone()),
        Cause::InputLost => {
            let why =
                format!("its input was cut short, because its client left; the command {exit}");
            (Outcome::Failed, Some(Reason::InputLost), why)
        }
        Cause::BadCommand => (Outcome::Failed, Some(Reason::LaunchFailed), end.message.clone()),
        Cause::FetchFailed if end.oom_kills > 0 => {
            let why = "out of memory while fetching its files; ask for more mem";
            (Outcome::Failed, Some(Reason::FetchFailed), why.into())
        }
        Cause::FetchFailed => (Outcome::Failed, Some(Reason::FetchFailed), end.message.clone()),
        Cause::Fault => (Outcome::Dropped, Some(Reason::AgentFault), end.message.clone()),
        Cause::Shutdown if !context.started && end.started_unix_micros.is_none() => (
            Outcome::Dropped,
            Some(Reason::AgentFault),
            "the agent's supervisor was told to stop before the task started".into(),
        ),
        Cause::Shutdown => lost(&format!(
            "its machine was shutting down, or the agent's supervisor was told to stop; the command \
             {exit}"
        )),
        Cause::Vanished | Cause::NoSandbox if context.rebooted => lost("the machine rebooted"),
        Cause::NoSandbox if !context.started => (
            Outcome::Dropped,
            Some(Reason::AgentFault),
            "the agent or its supervisor stopped before the task started".into(),
        ),
        Cause::Vanished | Cause::NoSandbox => {
            lost("the agent's supervisor died and the command is gone, its exit status unknown")
        }
    };
    if !end.output_error.is_empty() && end.started_unix_micros.is_some() {
        message += &format!("; {}", end.output_error);
    }
    if end.leftovers > 0 {
        message += &leftovers(end);
    }
    if end.lost_output_bytes > 0 {
        let size = format_size_rounded(end.lost_output_bytes);
        message += &format!("; {size} of output could not be written to the agent's disk");
    }

    // A task's start is update 1, so its end is update 2, or 1 if it never started. A lost task
    // always gets 2: the agent may have sent the start and died before storing it, and the master
    // would take a second update 1 for a repeat.
    let sequence = if context.started || outcome == Outcome::Lost { 2 } else { 1 };
    let time = Time::from_micros(end.unix_micros);
    let mut status =
        TaskStatus::new(task, sequence, TaskState::Ended(outcome), time).with_message(message);
    status.reason = reason;
    status.exit_code = end.exit_code;
    status.signal = end.signal;
    status.mem_limit = end.mem_limit;
    status.mem_peak = end.mem_peak;
    status.cpu_time = end.cpu_micros.map(Duration::from_micros);
    status.throttled_time = end.throttled_micros.map(Duration::from_micros);
    status.leftover_processes = end.leftovers;
    status.output_bytes = (outcome != Outcome::Lost).then_some(end.output_bytes);
    status
}

fn leftovers(end: &End) -> String {
    let what = match end.leftovers {
        1 => "1 process that it left behind was".into(),
        count => format!("{count} processes that it left behind were"),
    };
    let more = if end.leftovers as usize > end.leftover_names.len() { " and more" } else { "" };
    format!("; {what} ended: {}{more}", end.leftover_names.join(", "))
}

fn out_of_memory(end: &End, exit: &str) -> String {
    let figures = [("limit", end.mem_limit), ("peak", end.mem_peak)]
        .into_iter()
        .filter_map(|(name, bytes)| Some(format!(", {name} {}", format_size_rounded(bytes?))));
    format!(
        "out of memory{}: the kernel killed {} of the task's processes, and the command {exit}; ask \
         for more mem",
        figures.collect::<String>(),
        end.oom_kills,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(cause: Cause, end: End, started: bool, rebooted: bool) -> TaskStatus {
        status(
            "t".parse().unwrap(),
            &End { cause: cause.into(), ..end },
            Context { started, rebooted },
        )
    }

    #[test]
    fn only_the_kernels_count_makes_an_end_out_of_memory() {
        let mem_limit = Some(64 << 20);
        let mem_peak = Some(63 << 20);
        let child_died =
            End { exit_code: Some(0), oom_kills: 1, mem_limit, mem_peak, ..End::default() };
        let status = read(Cause::Exited, child_died, true, false);
        assert_eq!(status.state, TaskState::Ended(Outcome::Failed));
        assert!(status.message.starts_with("out of memory, limit 64MiB, peak 63MiB"), "{status:?}");

        let look_alike = End { exit_code: Some(137), mem_limit, ..End::default() };
        assert_eq!(read(Cause::Exited, look_alike, true, false).reason, Some(Reason::Exited));
    }

    #[test]
    fn a_task_is_dropped_only_if_it_cannot_have_run() {
        let outcome = |cause, started, rebooted| {
            read(cause, End::default(), started, rebooted).state.outcome().unwrap()
        };
        assert_eq!(outcome(Cause::NoSandbox, false, false), Outcome::Dropped);
        assert_eq!(outcome(Cause::NoSandbox, false, true), Outcome::Lost);
        assert_eq!(outcome(Cause::NoSandbox, true, false), Outcome::Lost);
        assert_eq!(outcome(Cause::Vanished, false, false), Outcome::Lost);
    }
}
