use allot_sdk::batch::RetryPolicy;

use super::*;

#[test]
fn the_notes_of_release_0_1_are_read() {
    let dir = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/notes/0.1");
    let note = |key: NoteKey| std::fs::read(dir.join(key.as_str())).unwrap_or_default().into();
    let (spec, progress) = Progress::read(note).unwrap();
    assert_eq!(
        (spec.name(), spec.task.command.argv.join(" ")),
        (Some("thumbs"), "./thumb -v".into())
    );
    assert_eq!(
        (spec.count, spec.retries, spec.priority, spec.program_is_missing),
        (10, 2, -3, true)
    );
    assert_eq!(spec.constraints, ["rack=r1".parse().unwrap()]);

    assert_eq!(Vec::from_iter(progress.batch.ended.ranges()), [0..3, 5..6]);
    assert_eq!((progress.failed(), progress.exit_code, progress.stopped), (1, 7, Some(143)));
    let due = Attempt { index: 3, counts: attempts(2, 1) };
    assert_eq!(progress.due(3), due);
    assert_eq!(
        (progress.shown.complete(), progress.shown.offsets(due)),
        (Indices::of(0..2), [400, 50])
    );
}

type Notes = BTreeMap<NoteKey, Arc<[u8]>>;

fn notes_of_a_run(count: u64) -> Notes {
    let spec = include_bytes!("../../../tests/notes/0.1/allot-run.spec");
    let spec = RunSpec { count, ..RunSpec::decode(spec).unwrap() };
    Notes::from([(spec_key(), spec.encode().into())])
}

/// Of three indices one runs on, one is done, and one fails and is tried again.
fn end_scattered(progress: &mut Progress, index: u64) {
    let mut end = |retries, cause| {
        progress.record_end(&crate::run::tasks::policy(RetryPolicy::run(retries)), index, cause);
    };
    match index % 3 {
        0 => {}
        1 => {
            end(0, if index % 2 == 1 { EndCause::Failed } else { EndCause::Succeeded });
            progress.shown.finish(index);
            progress.exit_code = (index % 2) as u8;
        }
        _ => [EndCause::Revoked, EndCause::Failed, EndCause::Revoked]
            .into_iter()
            .for_each(|it| end(1, it)),
    }
}

#[test]
fn the_bytes_written_for_an_end_do_not_grow_with_the_run() {
    let mut progress = Progress::default();
    let mut bytes_for_each = |indices: std::ops::Range<u64>| {
        let mut bytes = 0;
        for index in indices.clone() {
            end_scattered(&mut progress, index);
            bytes += progress.writes().iter().map(|(_, value)| value.len() as u64).sum::<u64>();
        }
        bytes / (indices.end - indices.start)
    };
    let (early, late) = (bytes_for_each(0..2000), bytes_for_each(2000..60_000));
    assert!(late < 300 && late < early + early / 4, "{early} and then {late}");
}

#[test]
fn a_client_that_is_cut_off_after_any_write_leaves_all_that_it_had_saved() {
    let (mut notes, mut progress) = (notes_of_a_run(900), Progress::default());
    let read = |notes: &Notes| Progress::read(|key| notes.get(&key).cloned().unwrap_or_default());
    let facts = |it: &Progress| {
        let tries = Vec::from_iter(it.batch.all_attempts());
        (it.batch.ended.clone(), it.shown.complete(), tries, it.failed(), it.exit_code)
    };
    let mut most_segments = 0;
    for index in 0..900 {
        end_scattered(&mut progress, index);
        for (key, value) in progress.writes() {
            notes.insert(key, value.into());
            assert_eq!(facts(&read(&notes).unwrap().1), facts(&progress), "{index}");
        }
        most_segments = most_segments.max(progress.log.segments());
        if index % 400 == 0 {
            progress = read(&notes).unwrap().1;
        }
    }
    assert!(most_segments > 2, "{most_segments}");
    let stored = RunSnapshot::decode(&*notes[&progress_key()]).unwrap();
    assert_eq!(Indices::from_lengths(&stored.done, 900), None, "0.1 would miss the log");
}
