//! The entries of a job's log. Each records the state of an index after one of its tasks has ended.
//!
//! This is a stored format, so never reuse a field number.

use allot_sdk::Invalid;
use prost::Message;

use super::job::State;
use super::run::Run;
use super::stored::decode;

/// Protobuf merges concatenated messages, so a whole log decodes as one of these.
#[derive(Clone, Message)]
pub struct EndLog {
    #[prost(message, repeated, tag = "1")]
    ends: Vec<End>,
    /// In a concatenation, the last value wins.
    #[prost(string, optional, tag = "2")]
    last_failure: Option<String>,
}

#[derive(Clone, Message)]
struct End {
    #[prost(uint64, tag = "1")]
    run: u64,
    #[prost(uint64, tag = "2")]
    index: u64,
    /// The revision under which the index succeeded or failed for good. Unset if it will be
    /// retried.
    #[prost(uint64, optional, tag = "3")]
    ended_under: Option<u64>,
    #[prost(bool, tag = "4")]
    has_failed: bool,
    /// See [`Run::last_tags`]. Without it, the two counts below are zero.
    #[prost(string, optional, tag = "5")]
    last_tag: Option<String>,
    #[prost(uint32, tag = "6")]
    failures: u32,
    #[prost(uint32, tag = "7")]
    interruptions: u32,
}

impl EndLog {
    pub fn of_last_failure(text: &str) -> Self {
        Self { ends: Vec::new(), last_failure: Some(text.into()) }
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// Records the index's state in `run`, after a task of `revision` has ended.
    pub fn add(&mut self, run: &Run, index: u64, revision: u64) {
        let attempts = run.batch.attempts(index);
        self.ends.push(End {
            run: run.number,
            index,
            ended_under: run.batch.ended.contains(index).then_some(revision),
            has_failed: run.batch.failed.contains(index),
            last_tag: run.last_tags.get(&index).cloned(),
            failures: attempts.failures,
            interruptions: attempts.interruptions,
        });
    }
}

/// Applies the log to a snapshot. The snapshot has every run and revision that the log names,
/// because adding one always writes a new snapshot.
pub fn replay(log: &[u8], state: &mut State) -> Result<(), Invalid> {
    let EndLog { ends, last_failure } = decode(log)?;
    let mismatch = || Invalid::new("its log does not match its snapshot");
    for End { run, index, ended_under, has_failed, last_tag, failures, interruptions } in ends {
        let run = state.runs.iter_mut().find(|it| it.number == run).ok_or_else(mismatch)?;
        if let Some(revision) = ended_under {
            run.batch.ended.insert(index);
            run.revisions.get_mut(&revision).ok_or_else(mismatch)?.ended.insert(index);
        }
        if has_failed {
            run.batch.failed.insert(index);
        }
        run.set_attempts(index, last_tag, failures, interruptions);
    }
    if let Some(text) = last_failure {
        state.last_failure = text;
    }
    Ok(())
}
