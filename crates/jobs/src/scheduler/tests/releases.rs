//! Notes that releases have written, which this one must keep reading.
//!
//! Each directory under `tests/notes` holds one release's. `RECORD_FIXTURES` names a new one to
//! write.

use std::fs;
use std::path::Path;

use super::*;

type Notes = BTreeMap<String, Vec<u8>>;

/// A cron job with a past run, an array with failures, and services after and amid an update.
fn busy_world() -> World {
    let mut world = World::new();
    let of = |world: &World, job: &str| {
        let is_its = |id: &TaskId| TaskName::parse(id).unwrap().job == job;
        Vec::from_iter(world.running().into_iter().filter(is_its))
    };
    let hourly = api::CronSpec { schedule: "@hourly".into(), ..Default::default() };
    world.run(spec("cron", 1, "work", Kind::Cron(hourly)));
    for hour in 1..=3 {
        world.pass(3600 * SECOND);
        world.apply_kills_and_starts();
        if hour == 1 {
            world.end(&of(&world, "cron")[0], Outcome::Finished);
        }
    }

    let retried = api::BatchSpec { retries: 1, ..Default::default() };
    world.run(spec("array", 4, "work", Kind::Batch(retried)));
    world.apply_kills_and_starts();
    world.end(&of(&world, "array")[0], Outcome::Finished);
    for _ in 0..3 {
        world.end(&of(&world, "array")[0], Outcome::Failed);
        world.live(3);
    }

    let service = |name, command| spec(name, 2, command, Kind::Service(Default::default()));
    world.run(service("back", "v1"));
    world.run(service("web", "v1"));
    world.live(4);
    world.run(service("back", "v2"));
    world.apply_kills_and_starts();
    world.end(&of(&world, "back")[0], Outcome::Failed);
    world.live(8);
    world.change("back", Change::Stop(Stop {}));
    world.run(service("web", "v2"));
    world
}

fn check(notes: &Notes, now: Time) {
    let mut scheduler = scheduler("");
    let borrowed = notes.iter().map(|(key, value)| (key.clone(), &value[..])).collect();
    assert_eq!(scheduler.load(now, "1-".into(), &borrowed), [""; 0]);
    let [array, back, cron, web] =
        ["array", "back", "cron", "web"].map(|name| scheduler.view(now, name).unwrap());

    let range = |index| vec![api::IndexRange { first: index, last: index }];
    assert_eq!(
        (array.count, &array.runs[0].succeeded, &array.runs[0].failed),
        (4, &range(0), &range(1))
    );
    assert_eq!(scheduler.jobs["array"].state.runs[0].steps[0].batch.attempts(2).failures, 1);
    assert_eq!((back.state(), back.revision, back.rolled_back_revision), (JobState::Stopped, 1, 2));
    assert_eq!((&*cron.schedule, cron.skipped_runs), ("@hourly in UTC", 1));
    assert_eq!(cron.next_run_unix_micros, Some(1_798_776_000_000_000));
    assert_eq!(
        Vec::from_iter(cron.runs.iter().map(|it| it.state())),
        [JobState::Running, JobState::Succeeded]
    );
    assert_eq!(
        (web.state(), web.revision, web.update.unwrap().from_revision),
        (JobState::Updating, 2, 1)
    );
    assert_eq!(scheduler.jobs["web"].spec().steps[0].task.command.argv, ["v2"]);

    // A field that is no longer understood would be missing once its note is written again.
    let mut again = Notes::new();
    for job in scheduler.jobs.values_mut() {
        job.saved = Default::default();
        for effect in job.store(&mut 0) {
            let Effect::Store(key, value) = effect else { panic!("{effect:?}") };
            again.insert(key.to_string(), value);
        }
    }
    for (key, value) in notes {
        assert!(again[key].len() >= value.len(), "{key}");
    }
}

#[test]
fn every_releases_notes_are_read() {
    let (world, releases) =
        (busy_world(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/notes"));
    check(&world.notes, world.now);
    if let Some(release) = std::env::var_os("RECORD_FIXTURES") {
        let dir = releases.join(release);
        fs::create_dir(&dir).expect("a fixture is never recorded again");
        world.notes.iter().for_each(|(key, value)| fs::write(dir.join(key), value).unwrap());
    }
    let list = |dir: &Path| Vec::from_iter(fs::read_dir(dir).unwrap().map(|it| it.unwrap().path()));
    assert!(!list(&releases).is_empty());
    for release in list(&releases) {
        println!("checking {}", release.display());
        let name = |file: &Path| file.file_name().unwrap().to_str().unwrap().to_string();
        check(
            &list(&release).iter().map(|it| (name(it), fs::read(it).unwrap())).collect(),
            world.now,
        );
    }
}

#[test]
fn an_array_that_0_1_left_running_takes_edits() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/notes/0.1");
    for (command, runs) in [("work", 1), ("other", 2)] {
        let mut world = World::new();
        for key in ["job.array", "spec.array.1"] {
            world.notes.insert(key.into(), fs::read(dir.join(key)).unwrap());
        }
        for id in ["array.2.1.0-8", "array.3.1.0-9"] {
            let task = ModelTask { is_launched: true, ..ModelTask::default() };
            world.tasks.insert(id.parse().unwrap(), task);
        }
        world.fail_over(SECOND);
        // Index 1, which has failed, is left out.
        world.run(spec("array", 1, command, Kind::Batch(Default::default())));
        world.fail_over(SECOND);
        while let Some(id) = world.ids(|_| true).pop() {
            world.end(&id, Outcome::Finished);
        }
        let view = world.view("array");
        assert_eq!((view.state(), view.runs.len()), (JobState::Succeeded, runs));
    }
}
