//! The shell around the production core, with a disk that is slow and a process that dies.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allot_core::{Command, Core, Effects, Input, Message, PlacementPolicy, RequestId, Settings};
use allot_model::records::{Change, Record, RecordKey};
use allot_model::scheduler::{Call, Event};
use allot_model::{Epoch, Time};

use crate::network::{Down, Peer};
use crate::referee::Rule;
use crate::stage::{Plant, Seen, Stage, Step, parse};
use crate::trace;

pub const HEARTBEAT: Duration = Duration::from_secs(2);
pub const LOST_AFTER: Duration = Duration::from_secs(10);

pub struct Master {
    pub core: Option<Core>,
    settings: Settings,
    epoch: u64,
    disk: BTreeMap<RecordKey, Record>,
    /// The changes of each input that are not on disk, and how many inputs are being committed.
    unsynced: VecDeque<Vec<Change>>,
    syncing: usize,
    /// Changes since this start.
    written: u64,
    synced: u64,
    /// The changes that each command's answer must wait for.
    commands: Vec<u64>,
    tick_is_planned: bool,
}

/// Short enough for every timeout to pass within a run.
fn settings(stage: &mut Stage) -> Settings {
    let mut settings = Settings::default();
    settings.agent_timeout = 4 * HEARTBEAT;
    settings.lost_after = LOST_AFTER;
    settings.offer_lease = Duration::from_secs(4);
    settings.earmark_after = Duration::from_secs(2);
    settings.revoke_after = Duration::from_secs(2);
    settings.min_runtime = Duration::from_secs(1);
    settings.placement = stage.pick(&[PlacementPolicy::Pack, PlacementPolicy::Spread]);
    settings.task_history = stage.pick(&[0, 3, 1000]);
    settings.max_uncommitted = stage.pick(&[6, 1000, 1000]);
    assert_eq!((settings.check(), settings.heartbeat_interval()), (Ok(()), HEARTBEAT));
    settings
}

impl Master {
    pub fn new(stage: &mut Stage) -> Self {
        Self {
            core: None,
            settings: settings(stage),
            epoch: 0,
            disk: BTreeMap::new(),
            unsynced: VecDeque::new(),
            syncing: 0,
            written: 0,
            synced: 0,
            commands: Vec::new(),
            tick_is_planned: false,
        }
    }

    pub fn start(&mut self, stage: &mut Stage) {
        self.epoch += 1;
        stage.trace(|| format!("the master starts epoch {}", self.epoch));
        let mut records: Vec<_> = self.disk.values().cloned().collect();
        if records.iter().any(|it| matches!(it, Record::Revocation(_))) {
            stage.see(Seen::RestartDuringRevocation);
        }
        stage.dice.shuffle(&mut records);
        let (settings, epoch) = (self.settings.clone(), Epoch(self.epoch));
        match Core::recover(settings, parse("c"), epoch, stage.now, records) {
            Ok(core) => self.core = Some(core),
            Err(error) => return stage.referee.fail(Rule::Invariants, error.to_string()),
        }
        stage.network.is_listening = true;
        self.handle(stage, Input::Tick);
    }

    /// Of the inputs that the core has not heard to be durable, any prefix may be.
    pub fn crash(&mut self, stage: &mut Stage) {
        if self.core.take().is_none() {
            return;
        }
        stage.trace(|| "the master dies".into());
        let kept = stage.dice.usize(..=self.unsynced.len());
        if kept > 0 {
            stage.see(Seen::RestartKeepingUnconfirmedWrites);
        }
        if kept < self.unsynced.len() {
            stage.see(Seen::RestartLosingWrites);
        }
        self.store(stage, kept);
        self.unsynced.clear();
        (self.syncing, self.written, self.synced, self.tick_is_planned) = (0, 0, 0, false);
        stage.stop_listening();
        stage.after(10..2000, Step::MasterStarts);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.core.as_ref()?.next_deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn command(&mut self, stage: &mut Stage, command: Command) {
        self.commands.push(0);
        self.handle(stage, Input::Operator(RequestId(self.commands.len() as u64 - 1), command));
    }

    pub fn tick(&mut self, stage: &mut Stage, epoch: u64) {
        if epoch == self.epoch {
            self.tick_is_planned = false;
            self.handle(stage, Input::Tick);
        }
    }

    pub fn synced(&mut self, stage: &mut Stage, epoch: u64) {
        if epoch == self.epoch && self.core.is_some() {
            let inputs = std::mem::take(&mut self.syncing);
            self.store(stage, inputs);
            self.handle(stage, Input::Committed(self.synced));
        }
    }

    /// The shell's own, to every framework.
    pub fn send_heartbeats(&self, stage: &mut Stage) {
        for session in stage.served_sessions() {
            if matches!(stage.connection(session).peer, Peer::Framework(_)) {
                stage.send_down(session, Down::Event(Event::Heartbeat));
            }
        }
    }

    pub fn handle(&mut self, stage: &mut Stage, input: Input) {
        let Some(core) = &mut self.core else { return };
        stage.see(Seen::Input);
        trace::input(stage, &input);
        stage.referee.master_hears(stage.now, &input);
        let is_tick = matches!(input, Input::Tick);
        let request = if let Input::Operator(request, _) = input { Some(request) } else { None };
        if let Input::Closed(session) = input {
            stage.connection(session).is_served = false;
            stage.send_down(session, Down::Hangup(None));
        }

        let mut effects = Effects::default();
        core.handle(stage.now, input, &mut effects);
        let mut verdict = core.check_invariants();
        if is_tick {
            verdict = verdict.and_then(|()| core.check_nothing_is_left_free());
        } else if !std::mem::replace(&mut self.tick_is_planned, true) {
            stage.after(0..30, Step::Tick(self.epoch));
        }
        if let Err(violation) = verdict {
            stage.referee.fail(Rule::Invariants, violation.to_string());
        }

        let has_written = !effects.changes.is_empty();
        if has_written {
            self.written += effects.changes.len() as u64;
            self.unsynced.push_back(effects.changes);
        }
        if let Some(request) = request {
            self.commands[request.0 as usize] = self.written;
        }
        self.begin_sync(stage);
        effects.messages.into_iter().for_each(|message| self.deliver(stage, message));
        if has_written && stage.plant == Some(Plant::CommitReportedEarly) {
            self.handle(stage, Input::Committed(self.written));
        }
        // Deaths at random moments seldom fall between a write and its commit.
        if has_written && stage.mishap(100) {
            self.crash(stage);
        }
    }

    fn deliver(&mut self, stage: &mut Stage, message: Message) {
        trace::message(stage, &message);
        stage.referee.master_says(&message);
        let (session, message) = match message {
            Message::Scheduler(session, Event::Update(status))
                if stage.plant == Some(Plant::UpdateSkipped) && status.sequence == 1 =>
            {
                let call = Call::Acknowledge { task: status.task, sequence: 1 };
                return stage.send_up(session, crate::network::Up::Call(call));
            }
            Message::Scheduler(session, event) => (session, Down::Event(event)),
            Message::Agent(session, order) => (session, Down::Order(order)),
            Message::Close(session, refusal) => (session, Down::Hangup(refusal.map(|it| it.kind))),
            Message::Reply(request, Ok(done)) => {
                if self.synced < self.commands[request.0 as usize] {
                    stage.referee.fail(Rule::CommittedFirst, format!("the answer {done:?}"));
                }
                return;
            }
            Message::Reply(_, Err(_)) => return,
        };
        if stage.connection(session).is_served {
            stage.connection(session).is_served = !matches!(message, Down::Hangup(_));
            stage.send_down(session, message);
        }
    }

    /// One commit at a time takes all that waits.
    fn begin_sync(&mut self, stage: &mut Stage) {
        if self.syncing > 0 || self.unsynced.is_empty() {
            return;
        }
        self.syncing = self.unsynced.len();
        let is_slow = stage.mishap(12);
        if is_slow {
            stage.see(Seen::SlowCommit);
        }
        stage.after(if is_slow { 200..4000 } else { 5..60 }, Step::Synced(self.epoch));
    }

    fn store(&mut self, stage: &mut Stage, inputs: usize) {
        for change in self.unsynced.drain(..inputs).flatten() {
            self.synced += 1;
            stage.referee.stored(&change);
            match change {
                Change::Put(Record::Task(_) | Record::Progress(_))
                    if stage.plant == Some(Plant::TaskWriteDropped) => {}
                Change::Put(record) => drop(self.disk.insert(record.key(), record)),
                Change::Delete(key) => drop(self.disk.remove(&key)),
            }
        }
    }
}
