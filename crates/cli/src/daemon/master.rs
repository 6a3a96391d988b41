//! `allot-master`: its flags, and its life from start to shutdown.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use allot_master::{Config, Master, PlacementPolicy, Settings};
use allot_model::OverheadPolicy;
use allot_proto::{LocalUsers, Masters};
use anyhow::ensure;
use clap::ArgAction;
use sd_notify::NotifyState;

use super::values::{self, Span};
use super::{CommonFlags, Daemon, LAYERS_HELP, notify};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  allot-master --data-dir /var/lib/allot-master
  allot-master --config /etc/allot/master.toml --log-level debug";

/// The master of an Allot cluster: it offers the agents' resources to frameworks, in fair order
#[derive(Debug, clap::Parser)]
#[command(name = "allot-master", version, after_help = format!("{LAYERS_HELP}\n\n{EXAMPLES}"))]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = values::listen_address)]
    #[arg(default_value_t = Config::new(PathBuf::new()).listen)]
    listen: SocketAddr,
    /// The address at which others reach this master [default: the one it serves on]
    #[arg(long, value_name = "ADDR", value_parser = one_address)]
    advertise: Option<String>,
    /// Every member of a new group of masters, this one included; three or five make sense
    #[arg(long, value_name = "ADDR,...")]
    peers: Option<Masters>,
    /// In a group, a leader that is silent this long is replaced
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Config::new(PathBuf::new()).election_timeout))]
    election_timeout: Span,
    /// This master's directory from `allot init`; every call then needs TLS and a token
    #[arg(long, value_name = "DIR")]
    credentials: Option<PathBuf>,
    /// Without credentials, the users of this machine to serve besides the master's own and root;
    /// they can run commands on every agent
    #[arg(long, value_name = "USER,...")]
    allow_users: Option<LocalUsers>,
    /// The most messages a second from one principal; a call counts as ten, and each KiB as one
    /// more
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u32>)]
    #[arg(default_value_t = Config::new(PathBuf::new()).max_call_rate)]
    max_call_rate: u32,
    /// The most calls and streams that one principal may have open
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u32>)]
    #[arg(default_value_t = Config::new(PathBuf::new()).max_streams)]
    max_streams: u32,
    /// The most connections of one principal, unless it is an admin or an agent
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u32>)]
    #[arg(default_value_t = Config::new(PathBuf::new()).max_connections)]
    max_connections: u32,
    /// The most frameworks of one principal
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u64>)]
    #[arg(default_value_t = Settings::default().max_frameworks)]
    max_frameworks: u64,
    /// The most live tasks of one principal
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u64>)]
    #[arg(default_value_t = Settings::default().max_live_tasks)]
    max_live_tasks: u64,
    /// Serve anyone without credentials, beyond loopback too, although whoever reaches the port can run commands on every agent
    #[arg(long, value_name = "BOOL", value_parser = allot_model::units::parse_bool, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true", default_value_t = false)]
    insecure: bool,
    /// Run the jobs of `allot job` while this master leads
    #[arg(long, value_name = "BOOL", value_parser = allot_model::units::parse_bool, action = ArgAction::Set)]
    #[arg(num_args = 0..=1, default_missing_value = "true", default_value_t = true)]
    jobs: bool,
    /// An offer that gets no answer is rescinded after this long
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().offer_lease))]
    offer_lease: Span,
    /// How long a new offer cannot be rescinded for another framework [default: 500ms, or the lease
    /// if shorter]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    offer_hold: Option<Span>,
    /// After demand has waited this long while others overtake it, resources on one agent are kept
    /// free for it as tasks end
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().earmark_after))]
    earmark_after: Span,
    /// Whether running tasks are revoked (preempted) for waiting demand: on, dry-run or off
    #[arg(long, value_name = "MODE")]
    #[arg(default_value_t = Settings::default().revocation)]
    revocation: allot_model::RevocationMode,
    /// How long declared demand waits before tasks are revoked for it
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().revoke_after))]
    revoke_after: Span,
    /// How long before SIGTERM a framework is told of a revocation; at most half of --revoke-after
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().revoke_notice))]
    revoke_notice: Span,
    /// The most tasks revoked in a second for one tenant; drains do not count
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u32>)]
    #[arg(default_value_t = Settings::default().revoke_rate)]
    revoke_rate: u32,
    /// The longest grace period that a revoked task gets, except in a drain
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().max_revoke_grace))]
    max_revoke_grace: Span,
    /// A task that has run for less than this is revoked only for a guarantee
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().min_runtime), value_parser = values::span_or_zero)]
    min_runtime: Span,
    /// A task that would lose more running time than this is not revoked for a fair share
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().max_lost_work))]
    #[arg(value_parser = values::span_or_zero)]
    max_lost_work: Span,
    /// The memory of a task that asks for none; an executor gets half
    #[arg(long, value_name = "SIZE", value_parser = allot_model::units::parse_size)]
    #[arg(default_value = "512MiB", allow_hyphen_values = true)]
    default_mem: u64,
    /// Which agent a task goes to: pack picks the fullest, and spread the emptiest
    #[arg(long, value_name = "POLICY", default_value_t = Settings::default().placement)]
    placement: PlacementPolicy,
    /// Who pays for executor overhead: uncharged leaves it out of a role's quota, charged counts
    /// it, and minimum takes it from within each task
    #[arg(long, value_name = "POLICY", default_value_t = Settings::default().overhead_policy)]
    overhead_policy: OverheadPolicy,
    /// An agent that is silent this long is unreachable, and so are its tasks
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().agent_timeout))]
    agent_timeout: Span,
    /// An agent that is silent this long is forgotten, and its tasks are lost
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(default_value_t = Span(Settings::default().lost_after))]
    lost_after: Span,
    /// How long the archive keeps ended tasks, job runs and events; totals of usage stay
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "90d")]
    keep_history: Span,
    /// At this size, the archive removes the oldest entries of the tenant that has most
    #[arg(long, value_name = "SIZE", value_parser = history_size, default_value = "8GiB")]
    history_size: u64,
    /// The most that one principal may have stored of the files sent with tasks; at most half of
    /// the disk
    #[arg(long, value_name = "SIZE", value_parser = allot_model::units::parse_size)]
    #[arg(default_value = "10GiB", allow_hyphen_values = true)]
    content_quota: u64,
    /// How long such files are kept after their last use, once no task or job needs them
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "7d")]
    keep_content: Span,
    /// Keep no archive, for benchmarks and for tests of an upgrade
    #[arg(long, hide = true)]
    without_archive: bool,
    /// How many ended tasks are kept in memory, for `allot tasks` and to refuse their ids
    #[arg(long, value_name = "COUNT", value_parser = values::count::<usize>)]
    #[arg(default_value_t = Settings::default().task_history)]
    task_history: usize,
    /// With this many changes not yet on disk, launches are refused until the disk catches up
    #[arg(long, value_name = "COUNT", value_parser = values::count::<u64>)]
    #[arg(default_value_t = Settings::default().max_uncommitted)]
    max_uncommitted: u64,
}

fn history_size(text: &str) -> Result<u64, String> {
    let bytes = allot_model::units::parse_size(text)?;
    if bytes < allot_model::units::MIB { Err("use at least 1MiB".into()) } else { Ok(bytes) }
}

fn one_address(text: &str) -> anyhow::Result<String> {
    let masters: Masters = text.parse()?;
    ensure!(masters.addresses().len() == 1, "a master has one address");
    Ok(masters.to_string())
}

impl Daemon for Flags {
    type Config = Config;

    fn common(&self) -> &CommonFlags {
        &self.common
    }

    fn config(&self) -> anyhow::Result<Config> {
        let Self { agent_timeout, lost_after, offer_lease, .. } = self;
        let hold =
            self.offer_hold.unwrap_or(Span(Settings::default().offer_hold).min(*offer_lease));
        let mut config = Config::new(PathBuf::new());
        config.extensions = crate::extensions::all(self.jobs);
        config.listen = self.listen;
        config.advertise = self.advertise.clone();
        config.peers = self.peers.iter().flat_map(Masters::addresses).cloned().collect();
        config.election_timeout = self.election_timeout.0;
        config.credentials.clone_from(&self.credentials);
        config.max_call_rate = self.max_call_rate;
        config.max_streams = self.max_streams;
        config.settings.max_frameworks = self.max_frameworks;
        config.settings.max_live_tasks = self.max_live_tasks;
        config.max_connections = self.max_connections;
        config.allow_users = self.allow_users.clone().unwrap_or_default();
        config.insecure = self.insecure;
        config.keep_history = self.keep_history.0;
        config.history_bytes = self.history_size;
        config.content_quota = self.content_quota;
        config.keep_content = self.keep_content.0;
        config.has_archive = !self.without_archive;
        config.settings.offer_lease = offer_lease.0;
        config.settings.offer_hold = hold.0;
        config.settings.earmark_after = self.earmark_after.0;
        config.settings.revocation = self.revocation;
        config.settings.revoke_after = self.revoke_after.0;
        config.settings.revoke_notice = self.revoke_notice.0;
        config.settings.revoke_rate = self.revoke_rate;
        config.settings.max_revoke_grace = self.max_revoke_grace.0;
        config.settings.default_mem = self.default_mem;
        config.settings.min_runtime = self.min_runtime.0;
        config.settings.max_lost_work = self.max_lost_work.0;
        config.settings.placement = self.placement;
        config.settings.overhead_policy = self.overhead_policy;
        config.settings.agent_timeout = agent_timeout.0;
        config.settings.lost_after = lost_after.0;
        config.settings.task_history = self.task_history;
        config.settings.max_uncommitted = self.max_uncommitted;
        config.settings.check()?;
        let heartbeat = config.settings.heartbeat_interval();
        ensure!(
            agent_timeout.0 >= 2 * heartbeat,
            "--agent-timeout ({agent_timeout}) is too short for the heartbeat interval; make it at least {}",
            Span(2 * heartbeat)
        );
        config.data_dir = self.common.data_dir()?;
        config.check()?;
        Ok(config)
    }

    async fn serve(config: Config) -> anyhow::Result<()> {
        let mut signals = StopSignals::catch()?;
        super::raise_open_files()?;
        super::data_dir::claim(&config.data_dir)?;
        let mut master = Master::start(config).await?;
        // Ready is sent before there is a leader, because a group forms only once all its members
        // have started.
        notify(NotifyState::Ready);
        signals.or_failure(master.failed()).await?;
        notify(NotifyState::Stopping);
        signals.unless_repeated(master.shutdown()).await
    }
}

pub(crate) fn command() -> clap::Command {
    <Flags as clap::CommandFactory>::command()
}

/// Runs the master until a signal or a failure stops it.
pub fn main() -> ExitCode {
    super::main::<Flags>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::layers::read_all;

    #[test]
    fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
        let file = "data-dir = 'd'\noffer-lease = '1s'\nagent_timeout = '1s'\nlost-after = '1h'";
        let variables =
            [("ALLOT_OFFER_LEASE", "2s"), ("ALLOT_AGENT_TIMEOUT", "2s"), ("ALLOT_LOST_AFTER", "")];
        let flags: Flags = read_all(file, &variables, &["--offer-lease", "3s"]).unwrap();
        let Settings { offer_lease, agent_timeout, lost_after, .. } =
            flags.config().unwrap().settings;
        assert_eq!([offer_lease, agent_timeout, lost_after].map(|d| d.as_secs()), [3, 2, 3600]);
    }

    #[test]
    fn a_short_lease_shortens_the_default_hold_and_refuses_a_longer_one() {
        let hold = |flags| {
            let config = read_all::<Flags>("data-dir = 'd'", &[], flags).unwrap().config();
            config.map(|config| config.settings.offer_hold.as_millis()).map_err(|e| e.to_string())
        };
        assert_eq!(hold(&[]), Ok(500));
        assert_eq!(hold(&["--offer-lease=200ms"]), Ok(200));
        assert_eq!(hold(&["--offer-hold=30s"]), Ok(30_000));
        assert!(hold(&["--offer-hold=31s"]).unwrap_err().contains("longer than --offer-lease"));
    }

    #[test]
    fn the_allocators_knobs_reach_the_core() {
        let file = "data-dir = 'd'\nplacement = 'spread'";
        let flags: Flags = read_all(file, &[("ALLOT_EARMARK_AFTER", "3s")], &[]).unwrap();
        let Settings { placement, earmark_after, .. } = flags.config().unwrap().settings;
        assert_eq!((placement, earmark_after.as_secs()), (PlacementPolicy::Spread, 3));
    }

    #[test]
    fn the_settings_that_a_master_reports_read_back_as_its_file() {
        let flags = "--offer-lease=90s --offer-hold=1500ms --earmark-after=1s --placement=spread \
                     --revocation=dry-run --revoke-after=2min --revoke-notice=3s --revoke-rate=4 \
                     --min-runtime=0s --max-lost-work=5h --overhead-policy=charged \
                     --agent-timeout=6s --max-revoke-grace=1h --default-mem=3GiB \
                     --lost-after=70days --task-history=8 --max-uncommitted=9";
        let settings = |file: &str, flags: &[&str]| {
            let flags: Flags = read_all(&format!("data-dir = 'd'\n{file}"), &[], flags).unwrap();
            flags.config().unwrap().settings
        };
        let set = settings("", &flags.split(' ').collect::<Vec<_>>());
        let lines = set.entries().into_iter().map(|(key, value)| format!("{key} = '{value}'\n"));
        assert_eq!(settings(&lines.collect::<String>(), &[]), set);
    }

    #[test]
    fn a_switch_can_be_turned_off_from_above() {
        let insecure = |variables, flags| {
            read_all::<Flags>("insecure = true", variables, flags).unwrap().insecure
        };
        assert!(insecure(&[], &[]));
        assert!(!insecure(&[("ALLOT_INSECURE", "0")], &[]));
        assert!(!insecure(&[], &["--insecure=false"]));
        assert!(insecure(&[("ALLOT_INSECURE", "no")], &["--insecure"]));
    }

    #[test]
    fn a_mistake_names_its_place_and_its_remedy() {
        for (file, message) in [
            (
                "\nofer_lease = '1s'",
                "line 2: unknown key \"ofer_lease\"; did you mean \"offer-lease\"",
            ),
            ("zzz = 1", "the keys are data-dir, log-level, log-format"),
            ("[server]\nlisten = ':1'", "under no [section]"),
            (
                "offer-lease = 30",
                "line 1: offer-lease: invalid value \"30\": a duration needs a unit",
            ),
            ("offer-lease = 30s", "line 1: "),
            ("data-dir = ['a', 'b']", "expected one value"),
            ("data-dir = 'a'\ndata_dir = 'b'", "data-dir is given twice"),
            ("log-level = 'loud'", "use one of error, warn, info, debug, trace"),
        ] {
            let error = read_all::<Flags>(file, &[], &[]).unwrap_err();
            assert!(error.starts_with("FILE, line ") && error.contains(message), "{error}");
        }
        let error = read_all::<Flags>("", &[("ALLOT_TASK_HISTORY", "0")], &[]).unwrap_err();
        assert!(error.starts_with("ALLOT_TASK_HISTORY: invalid value \"0\""), "{error}");
    }
}
