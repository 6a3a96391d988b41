//! The master: the real core, with a simulated disk that is slow and a process that crashes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use allot_core::{Command, Core, Effects, Input, Message, PlacementPolicy, RequestId, Settings};
use allot_model::records::{Change, Record, RecordKey};
use allot_model::scheduler::{Call, Event};
use allot_model::{Epoch, Time};

use crate::checker::Rule;
use crate::env::{Coverage, Env, PlantedBug, Step, parse};
use crate::network::{Down, Peer};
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
fn settings(env: &mut Env) -> Settings {
    let mut settings = Settings::default();
    settings.agent_timeout = 4 * HEARTBEAT;
    settings.lost_after = LOST_AFTER;
    settings.offer_lease = Duration::from_secs(4);
    settings.earmark_after = Duration::from_secs(2);
    settings.revoke_after = Duration::from_secs(2);
    settings.min_runtime = Duration::from_secs(1);
    settings.placement = env.pick(&[PlacementPolicy::Pack, PlacementPolicy::Spread]);
    settings.task_history = env.pick(&[0, 3, 1000]);
    settings.max_uncommitted = env.pick(&[6, 1000, 1000]);
    assert_eq!((settings.check(), settings.heartbeat_interval()), (Ok(()), HEARTBEAT));
    settings
}

impl Master {
    pub fn new(env: &mut Env) -> Self {
        Self {
            core: None,
            settings: settings(env),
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

    pub fn start(&mut self, env: &mut Env) {
        self.epoch += 1;
        env.trace(|| format!("the master starts epoch {}", self.epoch));
        let mut records: Vec<_> = self.disk.values().cloned().collect();
        if records.iter().any(|it| matches!(it, Record::Revocation(_))) {
            env.cover(Coverage::RestartDuringRevocation);
        }
        env.rng.shuffle(&mut records);
        let (settings, epoch) = (self.settings.clone(), Epoch(self.epoch));
        match Core::recover(settings, parse("c"), epoch, env.now, records) {
            Ok(core) => self.core = Some(core),
            Err(error) => return env.checker.fail(Rule::Invariants, error.to_string()),
        }
        env.network.is_listening = true;
        self.handle(env, Input::Tick);
    }

    /// Any prefix of the uncommitted changes may have reached the disk.
    pub fn crash(&mut self, env: &mut Env) {
        if self.core.take().is_none() {
            return;
        }
        env.trace(|| "the master dies".into());
        let kept = env.rng.usize(..=self.unsynced.len());
        if kept > 0 {
            env.cover(Coverage::RestartKeepingUnconfirmedWrites);
        }
        if kept < self.unsynced.len() {
            env.cover(Coverage::RestartLosingWrites);
        }
        self.store(env, kept);
        self.unsynced.clear();
        (self.syncing, self.written, self.synced, self.tick_is_planned) = (0, 0, 0, false);
        env.stop_listening();
        env.after(10..2000, Step::MasterStarts);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.core.as_ref()?.next_deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn command(&mut self, env: &mut Env, command: Command) {
        self.commands.push(0);
        self.handle(env, Input::Operator(RequestId(self.commands.len() as u64 - 1), command));
    }

    pub fn tick(&mut self, env: &mut Env, epoch: u64) {
        if epoch == self.epoch {
            self.tick_is_planned = false;
            self.handle(env, Input::Tick);
        }
    }

    pub fn synced(&mut self, env: &mut Env, epoch: u64) {
        if epoch == self.epoch && self.core.is_some() {
            let inputs = std::mem::take(&mut self.syncing);
            self.store(env, inputs);
            self.handle(env, Input::Committed(self.synced));
        }
    }

    /// In production the server sends these, and not the core.
    pub fn send_heartbeats(&self, env: &mut Env) {
        for session in env.served_sessions() {
            if matches!(env.connection(session).peer, Peer::Framework(_)) {
                env.send_down(session, Down::Event(Event::Heartbeat));
            }
        }
    }

    pub fn handle(&mut self, env: &mut Env, input: Input) {
        let Some(core) = &mut self.core else { return };
        env.cover(Coverage::Input);
        trace::input(env, &input);
        env.checker.on_master_input(env.now, &input);
        let is_tick = matches!(input, Input::Tick);
        let request = if let Input::Operator(request, _) = input { Some(request) } else { None };
        if let Input::Closed(session) = input {
            env.connection(session).is_served = false;
            env.send_down(session, Down::Hangup(None));
        }

        let mut effects = Effects::default();
        core.handle(env.now, input, &mut effects);
        let mut result = core.check_invariants();
        if is_tick {
            result = result.and_then(|()| core.check_nothing_is_left_free());
        } else if !std::mem::replace(&mut self.tick_is_planned, true) {
            env.after(0..30, Step::Tick(self.epoch));
        }
        if let Err(violation) = result {
            env.checker.fail(Rule::Invariants, violation.to_string());
        }

        let is_revocation = |it: &Change| matches!(it, Change::Put(Record::Revocation(_)));
        let crash_odds = if effects.changes.iter().any(is_revocation) { 8 } else { 100 };
        let has_written = !effects.changes.is_empty();
        if has_written {
            self.written += effects.changes.len() as u64;
            self.unsynced.push_back(effects.changes);
        }
        if let Some(request) = request {
            self.commands[request.0 as usize] = self.written;
        }
        self.begin_sync(env);
        effects.messages.into_iter().for_each(|message| self.deliver(env, message));
        if has_written && env.bug == Some(PlantedBug::CommitReportedEarly) {
            self.handle(env, Input::Committed(self.written));
        }
        // Crashes at random moments would seldom fall between a write and its commit, or during a
        // revocation.
        if has_written && env.fault_one_in(crash_odds) {
            self.crash(env);
        }
    }

    fn deliver(&mut self, env: &mut Env, message: Message) {
        trace::message(env, &message);
        env.checker.on_master_message(&message);
        let (session, message) = match message {
            Message::Scheduler(session, Event::Update(status))
                if env.bug == Some(PlantedBug::UpdateSkipped) && status.sequence == 1 =>
            {
                let call = Call::Acknowledge { task: status.task, sequence: 1 };
                return env.send_up(session, crate::network::Up::Call(call));
            }
            Message::Scheduler(session, event) => (session, Down::Event(event)),
            Message::Agent(session, order) => (session, Down::Order(order)),
            Message::Close(session, refusal) => (session, Down::Hangup(refusal.map(|it| it.kind))),
            Message::Reply(request, Ok(done)) => {
                if self.synced < self.commands[request.0 as usize] {
                    env.checker.fail(Rule::CommittedFirst, format!("the answer {done:?}"));
                }
                return;
            }
            Message::Reply(_, Err(_)) => return,
        };
        if env.connection(session).is_served {
            env.connection(session).is_served = !matches!(message, Down::Hangup(_));
            env.send_down(session, message);
        }
    }

    /// One commit at a time takes all that waits.
    fn begin_sync(&mut self, env: &mut Env) {
        if self.syncing > 0 || self.unsynced.is_empty() {
            return;
        }
        self.syncing = self.unsynced.len();
        let is_slow = env.fault_one_in(12);
        if is_slow {
            env.cover(Coverage::SlowCommit);
        }
        env.after(if is_slow { 200..4000 } else { 5..60 }, Step::Synced(self.epoch));
    }

    fn store(&mut self, env: &mut Env, inputs: usize) {
        for change in self.unsynced.drain(..inputs).flatten() {
            self.synced += 1;
            env.checker.stored(&change);
            match change {
                Change::Put(Record::Task(_) | Record::Progress(_))
                    if env.bug == Some(PlantedBug::TaskWriteDropped) => {}
                Change::Put(record) => drop(self.disk.insert(record.key(), record)),
                Change::Delete(key) => drop(self.disk.remove(&key)),
            }
        }
    }
}
