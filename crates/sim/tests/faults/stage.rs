//! What every actor shares: the clock, the dice, the agenda, the network and the referee.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use allot_core::SessionId;
use allot_model::Time;

use crate::network::{Down, Network, Up};
use crate::referee::Referee;
use crate::{agent, framework};

/// A bug at the core's edge, put there to show that the checks find it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plant {
    /// The shell reports changes durable as it hands them to the disk.
    CommitReportedEarly,
    /// The disk confirms a task's records, and does not keep them.
    TaskWriteDropped,
    /// The shell acknowledges a task's first update itself.
    UpdateSkipped,
    /// An agent that restarts has no record of its tasks.
    AgentForgetsIds,
    /// An agent registers a cpu more than it has.
    AgentOverstatesResources,
    AgentNeverResends,
}

macro_rules! seen {
    ($($name:ident)+) => {
        /// The faults and situations that the usual seeds must reach.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Seen { $($name),+ }

        impl Seen {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

seen! {
    Input MessageLost MessageLate MessageRepeated ConnectionBroken Partition SilenceNoticed
    SlowCommit RestartLosingWrites RestartKeepingUnconfirmedWrites RestartDuringRevocation
    AgentRestart AgentRestartLosingWrites AgentReboot AgentDismissed StrayKilled
    Failover InstanceFenced TaskInherited FrameworkRemoved AcceptRepeated LaunchRefused
    DeclaredLaunch OpenLaunch StartInExecutor OfferRescinded RoleChanged Reserved
    Finished Failed Killed Dropped Unreachable LostToSilence RevokedForClaim Drained
}

pub enum Step {
    ToMaster(SessionId, Up),
    ToPeer(SessionId, Down),
    /// The master's disk has finished a commit. Both carry the epoch that they are for.
    Synced(u64),
    Tick(u64),
    MasterStarts,
    Agent(usize, agent::Alarm),
    Framework(usize, framework::Alarm),
    Fault,
    Command,
    Work,
    Inspect,
}

pub struct Stage {
    pub now: Time,
    pub dice: fastrand::Rng,
    pub network: Network,
    pub referee: Referee,
    pub plant: Option<Plant>,
    pub traced: bool,
    /// Whether faults still happen.
    pub stormy: bool,
    pub seen: BTreeMap<Seen, u64>,
    agenda: BTreeMap<(Time, u64), Step>,
    planned: u64,
}

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

impl Stage {
    pub fn new(seed: u64, plant: Option<Plant>, traced: bool) -> Self {
        let (now, network, referee, seen, agenda) = Default::default();
        let dice = fastrand::Rng::with_seed(seed);
        Self { now, dice, network, referee, plant, traced, stormy: true, seen, agenda, planned: 0 }
    }

    pub fn at(&mut self, time: Time, step: Step) {
        self.planned += 1;
        self.agenda.insert((time, self.planned), step);
    }

    pub fn after(&mut self, millis: Range<u64>, step: Step) {
        let time = self.moment(millis);
        self.at(time, step);
    }

    /// A random moment, this many milliseconds from now.
    pub fn moment(&mut self, millis: Range<u64>) -> Time {
        self.now + Duration::from_millis(self.dice.u64(millis))
    }

    /// Moves the clock to the next step. The core's `deadline` is one too, and shows as `None`.
    pub fn advance(&mut self, deadline: Option<Time>) -> Option<Step> {
        let first = self.agenda.first_entry().expect("an inspection is always planned");
        if let Some(deadline) = deadline.filter(|&it| it < first.key().0) {
            self.now = self.now.max(deadline);
            return None;
        }
        self.now = first.key().0;
        Some(first.remove())
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.dice.u32(..times) == 0
    }

    /// Like `one_in`, and never once the faults have stopped.
    pub fn mishap(&mut self, times: u32) -> bool {
        self.stormy && self.one_in(times)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.dice.usize(..choices.len())].clone()
    }

    pub fn see(&mut self, what: Seen) {
        *self.seen.entry(what).or_default() += 1;
        if what != Seen::Input {
            self.trace(|| format!("    ({what:?})"));
        }
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.traced {
            println!("{:8.3} {}", self.now.since(Time::default()).as_secs_f64(), line());
        }
    }
}
