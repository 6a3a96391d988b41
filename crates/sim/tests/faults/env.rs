//! The environment that every actor shares: the virtual clock, the random generator, the queue of
//! future steps, the network and the checker.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use allot_core::SessionId;
use allot_model::Time;

use crate::checker::Checker;
use crate::network::{Down, Network, Up};
use crate::{agent, framework};

/// A deliberate bug, which shows that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlantedBug {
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

macro_rules! coverage {
    ($($name:ident)+) => {
        /// The faults and situations that the usual seeds must reach.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Coverage { $($name),+ }

        impl Coverage {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

coverage! {
    Input MessageLost MessageLate MessageRepeated ConnectionBroken Partition SilenceNoticed
    SlowCommit RestartLosingWrites RestartKeepingUnconfirmedWrites RestartDuringRevocation
    AgentRestart AgentRestartLosingWrites AgentReboot AgentMarkedGone OrphanKilled
    Failover InstanceFenced TaskInherited FrameworkRemoved AcceptRepeated LaunchRefused Rerun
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
    Agent(usize, agent::Timer),
    Framework(usize, framework::Timer),
    Fault,
    Command,
    Work,
    Inspect,
}

pub struct Env {
    pub now: Time,
    pub rng: fastrand::Rng,
    pub network: Network,
    pub checker: Checker,
    pub bug: Option<PlantedBug>,
    pub traced: bool,
    /// Whether faults still happen.
    pub faults_enabled: bool,
    pub coverage: BTreeMap<Coverage, u64>,
    queue: BTreeMap<(Time, u64), Step>,
    scheduled: u64,
}

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

impl Env {
    pub fn new(seed: u64, bug: Option<PlantedBug>, traced: bool) -> Self {
        let (now, network, checker, coverage, queue) = Default::default();
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            now,
            rng,
            network,
            checker,
            bug,
            traced,
            faults_enabled: true,
            coverage,
            queue,
            scheduled: 0,
        }
    }

    pub fn at(&mut self, time: Time, step: Step) {
        self.scheduled += 1;
        self.queue.insert((time, self.scheduled), step);
    }

    pub fn after(&mut self, millis: Range<u64>, step: Step) {
        let time = self.moment(millis);
        self.at(time, step);
    }

    /// A random moment, this many milliseconds from now.
    pub fn moment(&mut self, millis: Range<u64>) -> Time {
        self.now + Duration::from_millis(self.rng.u64(millis))
    }

    /// Advances the clock to the next step. Returns `None` if the core's `deadline` comes first.
    pub fn advance(&mut self, deadline: Option<Time>) -> Option<Step> {
        let first = self.queue.first_entry().expect("an inspection is always planned");
        if let Some(deadline) = deadline.filter(|&it| it < first.key().0) {
            self.now = self.now.max(deadline);
            return None;
        }
        self.now = first.key().0;
        Some(first.remove())
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    /// Like `one_in`, and never once the faults have stopped.
    pub fn fault_one_in(&mut self, times: u32) -> bool {
        self.faults_enabled && self.one_in(times)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn cover(&mut self, what: Coverage) {
        *self.coverage.entry(what).or_default() += 1;
        if what != Coverage::Input {
            self.trace(|| format!("    ({what:?})"));
        }
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.traced {
            println!("{:8.3} {}", self.now.since(Time::default()).as_secs_f64(), line());
        }
    }
}
