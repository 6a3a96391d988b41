//! The archive on a real file, against sums and lists that are worked out independently.

use std::collections::BTreeMap;
use std::time::Duration;

use allot_archive::{Lookup, Reader, Retention, Snapshot, Writer};
use allot_model::Time;
use allot_proto::store::archive_entry::Entry;
use allot_proto::store::{ArchiveEntry, ArchivePage, EndedTask, Tail};
use allot_proto::v1::get_usage_request::By;
use allot_proto::v1::{
    ClusterEvent, EventFilter, HistoryFilter, Page, ReadOutputResponse, Reason, Resources,
    TaskState, TaskStatus, TaskView, WatchEventsRequest,
};

const SECOND: u64 = 1_000_000;
const HOUR: u64 = 3600 * SECOND;
const DAY: u64 = 24 * HOUR;
const START: u64 = 20_000 * DAY;
const KEEP_ALL: Retention = Retention { age: Duration::MAX, bytes: u64::MAX };

struct Archive {
    writer: Writer,
    dir: tempfile::TempDir,
    epoch: u64,
}

impl Archive {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { writer: Writer::open(&dir.path().join("db")).unwrap(), dir, epoch: 1 }
    }

    fn page(&self, time: u64, entries: Vec<ArchiveEntry>) -> ArchivePage {
        ArchivePage {
            first: self.writer.position(),
            epoch: self.epoch,
            time_unix_micros: time,
            entries,
        }
    }

    fn add(&mut self, time: u64, entries: impl IntoIterator<Item = ArchiveEntry>) {
        self.writer.apply([self.page(time, entries.into_iter().collect())]).unwrap();
    }

    fn trim(&mut self, now: u64, retention: Retention) {
        let steps =
            (0..10_000).find(|_| !self.writer.trim(Time::from_micros(now), retention).unwrap());
        assert!(steps.is_some(), "it never ends");
    }

    fn read(&self) -> Snapshot {
        Reader::open(&self.dir.path().join("db")).unwrap().begin().unwrap()
    }

    fn list(&self, filter: &HistoryFilter) -> Vec<TaskView> {
        let mut page = Page { size: 97, token: String::new() };
        let mut tasks = Vec::new();
        loop {
            let answer = self.read().history(filter, &page, false).unwrap();
            tasks.extend(answer.tasks);
            page.token = answer.next_page_token;
            if page.token.is_empty() {
                return tasks;
            }
        }
    }

    /// The events after the cursor, whether some were missed, and the next cursor.
    fn events(&self, mut request: WatchEventsRequest) -> (Vec<ClusterEvent>, bool, String) {
        let mut events = Vec::new();
        let mut missed = false;
        loop {
            let batch = self.read().events(&request).unwrap();
            events.extend(batch.events);
            missed |= batch.missed;
            request.after = batch.cursor;
            if batch.caught_up {
                return (events, missed, request.after);
            }
        }
    }

    fn after(&self, id: &str) -> (Vec<ClusterEvent>, bool, String) {
        self.events(WatchEventsRequest { after: id.into(), ..Default::default() })
    }
}

fn task(principal: &str, id: &str, launched: u64, ended: u64) -> TaskView {
    TaskView {
        id: id.into(),
        principal: principal.into(),
        role: format!("users/{principal}"),
        job: id.split('.').next().unwrap().into(),
        framework_name: "f".into(),
        hostname: "n1".into(),
        resources: Some(Resources { cpu_millis: 2000, mem_bytes: 1 << 30, ..Default::default() }),
        status: Some(TaskStatus {
            task_id: id.into(),
            state: TaskState::Finished.into(),
            time_unix_micros: ended,
            ..Default::default()
        }),
        launched_unix_micros: launched,
        started_unix_micros: Some(launched),
        released_unix_micros: Some(ended),
        ..Default::default()
    }
}

fn entry(task: &TaskView) -> ArchiveEntry {
    let is_lost_work = task.status.as_ref().unwrap().state() == TaskState::Revoked;
    let ended = EndedTask { task: Some(task.clone()), is_lost_work };
    ArchiveEntry { tenant: task.principal.clone(), entry: Some(Entry::Task(ended)) }
}

fn event(time_unix_micros: u64, kind: &str, message: &str) -> ArchiveEntry {
    let event = ClusterEvent {
        time_unix_micros,
        kind: kind.into(),
        message: message.into(),
        ..Default::default()
    };
    ArchiveEntry { tenant: String::new(), entry: Some(Entry::Event(event)) }
}

/// Tasks over three days that last from nothing to two days, in the order of their ends.
fn random_tasks(seed: u64, count: usize) -> Vec<TaskView> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut tasks = Vec::from_iter((0..count).map(|index| {
        let grain = [1, HOUR / 2][random.usize(..2)];
        let launched = START + random.u64(..3 * DAY) / grain * grain;
        let span = (random.u64(..2 * DAY) >> random.u32(..24)) / grain * grain;
        let principal = ["ann", "bob", "cy"][random.usize(..3)];
        let id = format!("job{}.{index}.{}.x", random.u32(..4), random.u32(1..3));
        let mut task = task(principal, &id, launched, launched + span);
        task.name = ["", "own-name", &task.job][random.usize(..3)].into();
        task.role += ["", "/sub", "2"][random.usize(..3)];
        task.hostname = format!("n{}", random.u32(..5));
        task.argv = vec!["run".into(), random.u32(..50).to_string()];
        task.waited_micros = random.bool().then(|| random.u64(..HOUR));
        let resources = task.resources.as_mut().unwrap();
        resources.cpu_millis = random.u64(1..8000);
        resources.custom_millis.insert("gpus".into(), 1000 * random.u64(1..3));
        let status = task.status.as_mut().unwrap();
        status.set_state(
            [TaskState::Finished, TaskState::Failed, TaskState::Revoked][random.usize(..3)],
        );
        status.exit_code = random.bool().then(|| random.i32(..3).abs() % 3);
        status.cpu_micros = random.bool().then(|| random.u64(..=span));
        task
    }));
    tasks.sort_by_key(|it| it.released_unix_micros);
    tasks
}

fn filled(tasks: &[TaskView]) -> Archive {
    let mut archive = Archive::new();
    for some in tasks.chunks(40) {
        archive.add(some.last().unwrap().released_unix_micros(), some.iter().map(entry));
    }
    archive
}

/// For each name: cpu-seconds, GPU-seconds, lost cpu-seconds and ended tasks.
fn usage(archive: &Archive, by: By, from: u64, to: u64) -> BTreeMap<String, [f64; 4]> {
    let rows = archive.read().usage(by, from, to).unwrap().into_rows();
    let row = |(name, owner, usage): (String, String, allot_proto::v1::Usage)| {
        let allocated = usage.allocated.unwrap();
        let gpus = allocated.custom.get("gpus").copied().unwrap_or(0.0);
        (name + &owner, [allocated.cpus, gpus, usage.lost.map_or(0.0, |it| it.cpus), usage.tasks])
    };
    rows.map(row).collect()
}

fn summed(tasks: &[TaskView], by: By, from: u64, to: u64) -> BTreeMap<String, [f64; 4]> {
    let mut sums = BTreeMap::<_, [f64; 4]>::new();
    for task in
        tasks.iter().filter(|it| it.launched_unix_micros < to && it.released_unix_micros() >= from)
    {
        let name = match by {
            By::Principal => task.principal.clone(),
            By::Job => task.job.clone() + &task.principal,
            By::Agent => task.hostname.clone(),
            _ => task.role.clone(),
        };
        let end = task.released_unix_micros();
        let seconds = (end.min(to) - task.launched_unix_micros.max(from)) as f64 / 1e6;
        let resources = task.resources.as_ref().unwrap();
        let cpus = resources.cpu_millis as f64 / 1000.0 * seconds;
        let is_revoked = task.status.as_ref().unwrap().state() == TaskState::Revoked;
        let gpus = resources.custom_millis["gpus"] as f64 / 1000.0 * seconds;
        let more = [cpus, gpus, cpus * f64::from(is_revoked), f64::from(end < to)];
        sums.entry(name).or_default().iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
    }
    sums
}

#[track_caller]
fn assert_near(ours: BTreeMap<String, [f64; 4]>, theirs: BTreeMap<String, [f64; 4]>) {
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for (a, b) in ours.values().flatten().zip(theirs.values().flatten()) {
        assert!((a - b).abs() <= 1e-6 + 1e-9 * b, "{ours:?}\nis not\n{theirs:?}");
    }
}

#[test]
fn usage_over_any_period_equals_the_sum_over_the_tasks() {
    let tasks = random_tasks(1, 600);
    let archive = filled(&tasks);
    let mut random = fastrand::Rng::with_seed(2);
    for round in 0..200 {
        let grain = [1, HOUR / 2, HOUR][round % 3];
        let from = START - HOUR + random.u64(..5 * DAY) / grain * grain;
        let to = from + (1 + (random.u64(..6 * DAY) >> random.u32(..12)) / grain) * grain;
        let by = [By::Role, By::Principal, By::Job, By::Agent][round % 4];
        assert_near(usage(&archive, by, from, to), summed(&tasks, by, from, to));
    }
}

#[test]
fn totals_outlive_their_tasks_by_the_hour_and_then_by_the_day() {
    let tasks = random_tasks(3, 300);
    let mut archive = filled(&tasks);
    let week = Retention { age: Duration::from_secs(7 * 86_400), ..KEEP_ALL };
    for (now, from, to) in [(30 * DAY, 5 * HOUR, 31 * HOUR), (900 * DAY, DAY, 3 * DAY)] {
        archive.trim(START + now, week);
        assert_eq!(archive.list(&HistoryFilter::default()), []);
        let [from, to] = [START + from, START + to];
        assert_near(usage(&archive, By::Job, from, to), summed(&tasks, By::Job, from, to));
        // Two parts of one bucket are estimates, and add up.
        let cpus =
            |from, to| usage(&archive, By::Role, from, to).values().map(|it| it[0]).sum::<f64>();
        let cut = from + HOUR / 3;
        assert!(
            cpus(from, cut) > 0.0
                && (cpus(from, cut) + cpus(cut, to) - cpus(from, to)).abs() < 1e-3
        );
    }
}

#[test]
fn a_task_comes_back_as_it_went_in_and_each_filter_selects_it_or_not() {
    let tasks = random_tasks(4, 500);
    let archive = filled(&tasks);
    let check = |change: &dyn Fn(&mut HistoryFilter), keeps: &dyn Fn(&TaskView) -> bool| {
        let mut filter = HistoryFilter::default();
        change(&mut filter);
        let expected = Vec::from_iter(tasks.iter().filter(|it| keeps(it)).cloned());
        assert!(!expected.is_empty() && archive.list(&filter) == expected, "{filter:?}");
    };
    let status = |task: &TaskView| task.status.clone().unwrap();
    let noon = START + DAY + DAY / 2;
    check(&|_| {}, &|_| true);
    check(&|it| it.since_unix_micros = Some(noon), &|it| it.released_unix_micros() >= noon);
    check(&|it| it.until_unix_micros = Some(noon), &|it| it.launched_unix_micros < noon);
    check(&|it| it.role = "users/ann".into(), &|it| {
        it.principal == "ann" && !it.role.ends_with('2')
    });
    check(&|it| it.principal = "bob".into(), &|it| it.principal == "bob");
    check(&|it| it.hostname = "n2".into(), &|it| it.hostname == "n2");
    check(&|it| it.push_states(TaskState::Failed), &|it| status(it).state() == TaskState::Failed);
    check(&|it| it.exit_code = Some(2), &|it| status(it).exit_code == Some(2));
    check(&|it| it.job = "job1".into(), &|it| it.job == "job1");
    let of_run = |it: &mut HistoryFilter| (it.job, it.run) = ("job1".into(), Some(2));
    check(&of_run, &|it| it.job == "job1" && it.id.ends_with(".2.x"));
    assert_eq!(archive.list(&HistoryFilter { job: "' OR 1 --".into(), ..Default::default() }), []);
}

#[test]
fn a_page_counts_once_however_often_it_comes_and_none_is_skipped() {
    let mut archive = Archive::new();
    let first = archive.page(START, vec![entry(&task("ann", "a", START, START + SECOND))]);
    let after_a_gap = ArchivePage { first: 3, ..first.clone() };
    archive.writer.apply([first.clone(), first.clone(), after_a_gap]).unwrap();
    archive.writer = Writer::open(&archive.dir.path().join("db")).unwrap();
    archive.writer.apply([first]).unwrap();
    assert_eq!((archive.writer.position(), archive.list(&HistoryFilter::default()).len()), (2, 1));
    assert_eq!(usage(&archive, By::Principal, 0, u64::MAX)["ann"], [2.0, 0.0, 0.0, 1.0]);
}

#[test]
fn a_task_is_found_by_its_id_its_name_or_a_unique_prefix() {
    let mut archive = Archive::new();
    let mut tasks =
        ["web.3.x", "web.30.x", "other", "other"].map(|id| task("ann", id, START, START));
    tasks[0].name = "web.3".into();
    tasks[3].name = "named".into();
    archive.add(START, tasks.iter().map(entry));
    let find = |text| match archive.read().find(text).unwrap() {
        Lookup::One(found) => found.number.to_string(),
        Lookup::Several(ids) => ids.join(" "),
        Lookup::None => "none".into(),
    };
    let found = ["web.3", "web.30", "other", "named", "oth", "web", "x", ""].map(find);
    assert_eq!(found, ["1", "2", "4", "4", "4", "web.3.x web.30.x", "none", "none"]);
}

#[test]
fn the_size_limit_takes_only_from_the_tenant_that_has_most() {
    let mut archive = Archive::new();
    let small = Vec::from_iter((0..50).map(|it| task("ann", &format!("job.{it}"), START, START)));
    archive.add(START, small.iter().map(entry));
    let (_, _, cursor) = archive.after("");
    let limit = Retention { bytes: 1 << 20, ..KEEP_ALL };
    for round in 0..20 {
        let flood = (0..1000).map(|index| {
            let task = task("bob", &format!("sweep.{round}.{index}"), START, START + SECOND);
            entry(&TaskView { argv: vec![format!("{round} {index}")], ..task })
        });
        archive.add(START, flood);
        archive.trim(START, limit);
    }
    let of =
        |name: &str| archive.list(&HistoryFilter { principal: name.into(), ..Default::default() });
    assert_eq!(of("ann"), small);
    let kept = of("bob");
    assert!(kept.len() < 10_000 && kept.iter().all(|it| it.argv.len() == 1));
    assert!(archive.writer.bytes().unwrap() <= 3 << 20);
    assert_eq!(usage(&archive, By::Principal, 0, u64::MAX)["bob"][3], 20_000.0);
    assert!(archive.after(&cursor).1, "a reader is told of the loss");
}

#[test]
fn a_cursor_at_any_position_repeats_and_skips_nothing() {
    let mut archive = Archive::new();
    let (_, _, start) = archive.after("");
    for (round, some) in random_tasks(5, 400).chunks(50).enumerate() {
        archive.epoch += round as u64 % 2;
        let time = START + round as u64 * 20 * SECOND;
        let entries = some.iter().flat_map(|it| [event(time, "agent", &it.id), entry(it)]);
        archive.add(time, entries);
    }
    let (all, missed, end) = archive.after(&start);
    assert_eq!((all.len(), missed), (800, false));
    for index in (0..800).step_by(33).chain([99, 100, 799]) {
        assert_eq!(archive.after(&all[index].id), (all[index + 1..].to_vec(), false, end.clone()));
    }
    let of_agents = EventFilter { kinds: vec!["agent".into()], ..Default::default() };
    let latest =
        WatchEventsRequest { latest: Some(2), filter: Some(of_agents), ..Default::default() };
    assert_eq!(archive.events(latest).0, [all[796].clone(), all[798].clone()]);
    let since =
        WatchEventsRequest { since_unix_micros: Some(START + 90 * SECOND), ..Default::default() };
    assert_eq!(archive.events(since).0, all[500..]);
    assert_eq!(archive.read().latest_events(&EventFilter::default(), &all[2].id).unwrap().len(), 2);

    // A reader has seen events that the backup of a restored master lacks.
    let lost = format!("e{}-802", archive.epoch);
    archive.epoch = 1000;
    archive.add(START + HOUR, ["a", "b", "c"].map(|it| event(START + HOUR, "master", it)));
    let (events, missed, _) = archive.after(&lost);
    assert_eq!((events.len(), missed), (3, true));
    assert!(
        archive
            .read()
            .events(&WatchEventsRequest { after: "7".into(), ..Default::default() })
            .is_err()
    );
}

#[test]
fn a_failed_tasks_output_is_wanted_until_it_has_come() {
    let mut archive = Archive::new();
    let mut failed = task("ann", "a", START, START);
    let status = failed.status.as_mut().unwrap();
    status.set_state(TaskState::Failed);
    status.output_bytes = Some(5);
    archive.add(START, [entry(&failed), entry(&failed), entry(&task("ann", "b", START, START))]);
    assert_eq!(archive.read().wanted_tails(9, |_| 0).unwrap().len(), 2);
    let output = Some(ReadOutputResponse { ended: true, ..Default::default() });
    let tails = [Tail { task: 1, output: output.clone() }, Tail { task: 2, output: None }];
    archive.add(
        START,
        tails.map(|it| ArchiveEntry { tenant: "ann".into(), entry: Some(Entry::Tail(it)) }),
    );
    assert!(archive.read().wanted_tails(9, |_| 0).unwrap().is_empty());
    assert_eq!([1, 2].map(|it| archive.read().tail(it).unwrap()), [output, None]);
}

#[test]
fn the_summary_suggests_what_was_used_and_more_memory_after_a_shortage() {
    let mut archive = Archive::new();
    let measured = |index: u64, reason| {
        let mut task = task("ann", &format!("job.{index}"), START, START + 100 * SECOND);
        let status = task.status.as_mut().unwrap();
        status.cpu_micros = Some((index + 1) * SECOND / 2);
        status.mem_peak_bytes = Some((100 + index) << 20);
        status.set_reason(reason);
        entry(&task)
    };
    archive.add(START, (0..100).map(|index| measured(index, Reason::Exited)));
    let summary = archive.read().summary(&HistoryFilter::default()).unwrap();
    assert_eq!((summary.cpus_used, summary.cpu_efficiency), (Some(0.475), Some(0.12625)));
    assert_eq!((summary.suggested_cpu_millis(), summary.suggested_mem_bytes()), (500, 256 << 20));
    archive.add(START, [measured(0, Reason::OutOfMemory)]);
    let summary = archive.read().summary(&HistoryFilter::default()).unwrap();
    assert_eq!((summary.out_of_memory, summary.suggested_mem_bytes()), (1, 2 << 30));
}

#[test]
fn the_file_can_be_copied_while_a_snapshot_is_open_and_the_writer_goes_on() {
    let tasks = random_tasks(6, 100);
    let mut archive = filled(&tasks);
    assert!(archive.writer.checkpoint().unwrap());
    let frozen = archive.read();
    let path = archive.dir.path().join("db");
    let before = std::fs::read(&path).unwrap();
    // Enough for SQLite to try a checkpoint of its own.
    (0..20).for_each(|_| archive.add(START, [event(START, "agent", &"x".repeat(1 << 20))]));
    assert!(std::fs::read(&path).unwrap() == before);
    let mut copy = Archive::new();
    drop(std::mem::replace(&mut copy.writer, Archive::new().writer));
    std::fs::write(copy.dir.path().join("db"), before).unwrap();
    copy.writer = Writer::open(&copy.dir.path().join("db")).unwrap();
    assert_eq!(
        (copy.writer.position(), copy.list(&HistoryFilter::default())),
        (frozen.position(), tasks)
    );
}
