//! The log of removals: when and why the files of ended tasks went, for those who ask for them.
//!
//! It is text, in two files of bounded size, and is never synced. Each entry begins with a newline
//! and ends with a full stop, so one that a crash has cut short is ignored and spoils no other.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use allot_model::Time;
use allot_model::display::counted;
use allot_model::units::MIB;

use crate::sandbox::data_dir::DataDir;

/// At this size the newer file replaces the older. It holds about 25,000 entries.
const FILE_BYTES: u64 = 4 * MIB;
/// No principal or role has this name.
const UNKNOWN_TENANT: &str = "-";
const DAY_SECS: u64 = 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    OlderThan(Duration),
    /// Older than this, with less than a quarter of the disk free.
    OldOnLowDisk(Duration),
    DiskNearlyFull,
    /// Only the sandbox was emptied. The output remains.
    DiskFull,
    TooMany,
    FewInodes,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST: &str = "and its owner had the most there";
        match *self {
            Self::OlderThan(age) => write!(f, "they were older than {}", in_words(age)),
            Self::OldOnLowDisk(age) => write!(
                f,
                "they were older than {} and less than a quarter of the disk was free",
                in_words(age)
            ),
            Self::DiskNearlyFull => write!(f, "the disk was nearly full {MOST}"),
            Self::DiskFull => write!(f, "the disk was full and its sandbox was among the largest"),
            Self::TooMany => write!(f, "the agent had too many sandboxes {MOST}"),
            Self::FewInodes => write!(f, "the disk was nearly out of inodes {MOST}"),
        }
    }
}

fn in_words(age: Duration) -> String {
    let days = age.as_secs() / DAY_SECS;
    if days > 0 && age.as_secs().is_multiple_of(DAY_SECS) {
        counted(days, "day")
    } else {
        humantime::format_duration(age).to_string()
    }
}

pub(crate) fn record(
    dir: &DataDir,
    task: &str,
    tenant: Option<&str>,
    at: Time,
    why: Why,
) -> io::Result<()> {
    let [newer, older] = dir.removal_logs();
    let tenant = tenant.unwrap_or(UNKNOWN_TENANT);
    let at = humantime::format_rfc3339_seconds(at.into());
    let mut file = File::options().create(true).append(true).mode(0o600).open(&newer)?;
    file.write_all(format!("\n{task} {tenant} {at} {why}.").as_bytes())?;
    if file.metadata()?.len() >= FILE_BYTES {
        fs::rename(newer, older)?;
    }
    Ok(())
}

/// Says when and why the task's files were last removed. Unless `tenant` is empty, it skips other
/// tenants' tasks with the same id. It may read the whole log, so call it only for missing files.
pub(crate) fn explain(dir: &DataDir, task: &str, tenant: &str) -> Option<String> {
    let start = format!("\n{task} ");
    let describe = |rest: &str| {
        let (owner, rest) = rest.lines().next()?.strip_suffix('.')?.split_once(' ')?;
        let (at, why) = rest.split_once(' ')?;
        let is_wanted = tenant.is_empty() || owner == tenant || owner == UNKNOWN_TENANT;
        is_wanted.then(|| format!("the files of task {task} were removed at {at}, because {why}"))
    };
    dir.removal_logs().iter().find_map(|path| {
        let bytes = fs::read(path).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        text.rmatch_indices(&start).find_map(|(index, _)| describe(&text[index + start.len()..]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARCH: Time = Time::from_micros(1_772_359_200_000_000);

    #[test]
    fn each_tenant_learns_of_its_own_latest_removal() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::at(root.path().into());
        let old = Why::OlderThan(Duration::from_secs(90 * DAY_SECS));
        record(&dir, "t", Some("ann"), MARCH, Why::DiskFull).unwrap();
        record(&dir, "t", Some("ann"), MARCH, old).unwrap();
        record(&dir, "t", Some("/web"), MARCH, Why::TooMany).unwrap();
        record(&dir, "t2", None, MARCH, Why::DiskNearlyFull).unwrap();

        assert_eq!(
            explain(&dir, "t", "ann").unwrap(),
            "the files of task t were removed at 2026-03-01T10:00:00Z, because they were older \
             than 90 days"
        );
        assert!(explain(&dir, "t", "").unwrap().contains("too many"));
        assert!(explain(&dir, "t2", "bob").unwrap().contains("nearly full"));
        assert_eq!(explain(&dir, "t", "bob"), None);
        assert_eq!(explain(&dir, "2", ""), None);
    }

    #[test]
    fn the_log_is_bounded_and_survives_a_torn_entry() {
        let root = tempfile::tempdir().unwrap();
        let dir = DataDir::at(root.path().into());
        let [newer, _] = dir.removal_logs();
        let known = || ["torn", "a", "b"].map(|task| explain(&dir, task, "").is_some());
        let fill_and_record = |task| {
            fs::write(&newer, "\ntorn ann 2026-03-01T10:00:00Z they w").unwrap();
            File::options().write(true).open(&newer).unwrap().set_len(FILE_BYTES).unwrap();
            record(&dir, task, None, MARCH, Why::TooMany).unwrap();
        };
        fill_and_record("a");
        assert_eq!(known(), [false, true, false]);
        fill_and_record("b");
        assert_eq!(known(), [false, false, true]);
    }
}
