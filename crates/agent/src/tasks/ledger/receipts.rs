//! What the agent keeps of each assignment, to show a master that was restored from a backup.

use std::sync::Arc;

use allot_model::agent::{Assignment, HeldTask};
use allot_model::{TaskId, limits};
use allot_proto::v1;
use prost::Message;

use super::Ledger;

/// For all receipts in one registration.
const BUDGET: usize = limits::WIRE_BYTES / 2;

/// An assignment without its inputs, encoded, which is several times smaller. It may be empty.
pub(crate) type Receipt = Arc<[u8]>;

pub(crate) fn receipt(assignment: &Assignment) -> Receipt {
    let mut assignment = assignment.clone();
    assignment.task.drop_inputs();
    v1::Assignment::from(assignment).encode_to_vec().into()
}

impl Ledger {
    /// Follows the task's launch, and is stored with it.
    pub fn keep_receipt(&mut self, id: &TaskId, receipt: Receipt) {
        if let Some(task) = self.tasks.get_mut(id).filter(|task| task.record.receipt.is_empty()) {
            task.record.receipt = receipt;
            self.changed.insert(id.clone());
        }
    }

    pub fn held(&self) -> Vec<HeldTask> {
        let (share, mut left) = (BUDGET / self.tasks.len().max(1), BUDGET);
        let mut show = |receipt: &[u8]| {
            let mut message = v1::Assignment::decode(receipt).ok()?;
            if let Some(task) = message.task.as_mut().filter(|_| receipt.len() > share) {
                (task.command, task.labels, task.health) = Default::default();
            }
            left = left.checked_sub(message.encoded_len())?;
            message.try_into().ok().map(Box::new)
        };
        let held = self.tasks.iter().map(|(id, task)| HeldTask {
            id: id.clone(),
            resources: task.record.resources.clone(),
            started: task.record.started,
            ended: task.record.ended,
            receipt: show(&task.record.receipt),
        });
        held.collect()
    }
}

#[cfg(test)]
mod tests {
    use allot_model::{Command, Resources, TaskSpec, Time};

    use super::*;
    use crate::runtime::supervisor::wire::Launch;

    #[test]
    fn receipts_hold_no_environment_and_long_commands_are_left_out_to_fit() {
        let mut ledger = Ledger::recover("boot".into(), None, Vec::new(), Vec::new());
        let resources: Resources = "cpus:1".parse().unwrap();
        for number in 0..200 {
            let word = if number == 0 { "short".into() } else { "x".repeat(90_000) };
            let id: TaskId = format!("t{number}").parse().unwrap();
            let mut task = TaskSpec::new(id.clone(), resources.clone(), Command::new([word]));
            task.command.env.insert("TOKEN".into(), "secret".into());
            let (framework, resources) = ("f".parse().unwrap(), resources.clone());
            ledger.launch(Time::default(), id.clone(), resources.clone(), Ok(Launch::default()));
            let (overhead, origin) = Default::default();
            let assignment = Assignment { task, framework, resources, overhead, origin };
            ledger.keep_receipt(&id, receipt(&assignment));
        }
        let held = ledger.held().into_iter();
        let commands: Vec<_> = held.map(|it| it.receipt.unwrap().task.template.command).collect();
        assert_eq!(commands[0], Command::new(["short"]));
        assert_eq!(commands[1..], vec![Command::default(); 199]);
    }
}
