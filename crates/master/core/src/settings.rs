//! The core's settings, and their defaults.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use allot_model::units::{MIB, format_size};
use allot_model::{Invalid, OverheadPolicy, RevocationMode};

/// Which agent a task goes to when several could take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlacementPolicy {
    /// The fullest, which keeps whole machines free for big tasks.
    #[default]
    Pack,
    /// The emptiest.
    Spread,
}

impl FromStr for PlacementPolicy {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "pack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err(Invalid::value("placement", text, "use pack or spread")),
        }
    }
}

impl fmt::Display for PlacementPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pack => "pack",
            Self::Spread => "spread",
        })
    }
}

/// Switches for the simulator and for tests. A real master leaves all of them at their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Simulation {
    /// Reports each decision in [`Effects::placements`](crate::Effects::placements).
    pub trace_placements: bool,
    /// Counts a connected agent as alive, so that a simulated year needs no heartbeats.
    pub trust_connections: bool,
    pub protections: Protections,
}

/// The rules that prevent hoarding, starvation and fragmentation. The simulator can switch each one
/// off, to show what it is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Protections {
    /// If off, an offer is safe for its whole lease, and leaving it unused has no penalty.
    pub holds: bool,
    /// If off, ranks are plain dominant shares.
    pub progress_floor: bool,
    /// If off, no agent is earmarked for a large task.
    pub earmarks: bool,
    /// If off, what a launch leaves over counts as declined, an offer does not grow once it is
    /// sent, and the free pieces of an agent are not joined.
    pub whole_offers: bool,
    /// If off, overhead is taken at launch, but is in no offer and is reported as free.
    pub visible_overhead: bool,
}

impl Default for Protections {
    fn default() -> Self {
        Self {
            holds: true,
            progress_floor: true,
            earmarks: true,
            whole_offers: true,
            visible_overhead: true,
        }
    }
}

/// How the core behaves. Nothing here is stored, so a restart may change any of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// An offer that gets no answer is rescinded after this long.
    pub offer_lease: Duration,
    /// For this long an offer is safe from other frameworks.
    pub offer_hold: Duration,
    /// Declared demand that has waited this long, and is passed over, gets an earmark.
    pub earmark_after: Duration,
    pub placement: PlacementPolicy,
    /// The mode at start. An operator can override it on the running cluster.
    pub revocation: RevocationMode,
    /// Tasks are killed for a declared demand that has waited this long.
    pub revoke_after: Duration,
    /// A victim's framework is told this much earlier, or half of `revoke_after` if that is less.
    pub revoke_notice: Duration,
    /// The most victims per second for one tenant. Drains are not counted.
    pub revoke_rate: u32,
    /// The longest grace period that a victim gets. It does not apply to drains.
    pub max_revoke_grace: Duration,
    /// A task that has run for less than this is revoked only for a guarantee.
    pub min_runtime: Duration,
    /// Work that would lose more running time than this is not revoked for a fair share, unless
    /// the claimant holds nothing and has waited long.
    pub max_lost_work: Duration,
    /// The bytes of memory for a task that asks for none. An executor gets half.
    pub default_mem: u64,
    /// Applies to new launches. Each task keeps the policy that it was launched under.
    pub overhead_policy: OverheadPolicy,
    /// An agent that is silent this long is unreachable, and so are its tasks.
    pub agent_timeout: Duration,
    /// An agent that is silent this long is forgotten, and its tasks are lost.
    pub lost_after: Duration,
    /// How many ended tasks are kept for listings, and to refuse their ids.
    pub task_history: usize,
    /// With this many changes not yet durable, launches are dropped as retryable.
    pub max_uncommitted: u64,
    /// The most frameworks of one principal, connected or not.
    pub max_frameworks: u64,
    /// The most live tasks of one principal. Further launches are dropped as retryable.
    pub max_live_tasks: u64,
    /// Reports what happens in [`Effects::happenings`](crate::Effects::happenings).
    pub has_archive: bool,
    pub simulation: Simulation,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            offer_lease: Duration::from_secs(30),
            offer_hold: Duration::from_millis(500),
            earmark_after: Duration::from_secs(10),
            placement: PlacementPolicy::default(),
            revocation: RevocationMode::default(),
            revoke_after: Duration::from_secs(30),
            revoke_notice: Duration::from_secs(5),
            revoke_rate: 10,
            max_revoke_grace: Duration::from_secs(5 * 60),
            default_mem: 512 * MIB,
            min_runtime: Duration::from_secs(60),
            max_lost_work: Duration::from_secs(30 * 60),
            overhead_policy: OverheadPolicy::default(),
            agent_timeout: Duration::from_secs(60),
            lost_after: Duration::from_secs(600),
            task_history: 10_000,
            max_uncommitted: 50_000,
            max_frameworks: 1000,
            max_live_tasks: 100_000,
            has_archive: false,
            simulation: Simulation::default(),
        }
    }
}

impl Settings {
    /// Refuses settings that contradict each other.
    pub fn check(&self) -> Result<(), Invalid> {
        let [hold, lease, lost, timeout] =
            [self.offer_hold, self.offer_lease, self.lost_after, self.agent_timeout];
        let shown = humantime::format_duration;
        if hold > lease {
            return Err(Invalid::new(format!(
                "--offer-hold ({}) is longer than --offer-lease ({}), but an offer ends with its \
                 lease; lower the first or raise the second",
                shown(hold),
                shown(lease)
            )));
        }
        if lost < timeout {
            return Err(Invalid::new(format!(
                "--lost-after ({}) is shorter than --agent-timeout ({}), but an agent is \
                 unreachable before it is lost; raise the first or lower the second",
                shown(lost),
                shown(timeout)
            )));
        }
        if self.default_mem < MIB {
            let why = "every task has a memory limit; use at least 1MiB";
            return Err(Invalid::value("--default-mem", &format_size(self.default_mem), why));
        }
        Ok(())
    }

    /// The settings that an operator can set, under their names in the configuration file.
    pub fn entries(&self) -> Vec<(&'static str, String)> {
        let span = |span| humantime::format_duration(span).to_string();
        vec![
            ("offer_lease", span(self.offer_lease)),
            ("offer_hold", span(self.offer_hold)),
            ("earmark_after", span(self.earmark_after)),
            ("placement", self.placement.to_string()),
            ("revocation", self.revocation.to_string()),
            ("revoke_after", span(self.revoke_after)),
            ("revoke_notice", span(self.revoke_notice)),
            ("revoke_rate", self.revoke_rate.to_string()),
            ("max_revoke_grace", span(self.max_revoke_grace)),
            ("min_runtime", span(self.min_runtime)),
            ("max_lost_work", span(self.max_lost_work)),
            ("default_mem", format_size(self.default_mem)),
            ("overhead_policy", self.overhead_policy.to_string()),
            ("agent_timeout", span(self.agent_timeout)),
            ("lost_after", span(self.lost_after)),
            ("task_history", self.task_history.to_string()),
            ("max_uncommitted", self.max_uncommitted.to_string()),
        ]
    }

    pub(crate) fn notice(&self) -> Duration {
        self.revoke_notice.min(self.revoke_after / 2)
    }

    /// How often agents send a heartbeat, and how often the shell sends one to each framework.
    pub fn heartbeat_interval(&self) -> Duration {
        (self.agent_timeout / 4).clamp(Duration::from_millis(50), Duration::from_secs(5))
    }
}
