//! Archives that the standard tools make, unpacked by a task and by those tools.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use allot_model::{File, Reason, Source};

use crate::rig::{Rig, task};

/// A zone with summer time, since zip keeps local times.
const ZONE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// `plain` fits every format. Everything has an old time, so that a time which is not restored shows.
const SOURCES: &str = r#"
mkdir -p plain/sub/empty plain/locked/inner plain/open odd holes linked/real
echo one > plain/a; : > plain/nothing; seq 30000 > plain/sub/numbers; echo two > plain/locked/inner/b
for mode in 400 666 700 777 4755; do echo $mode > plain/mode$mode; chmod $mode plain/mode$mode; done
ln plain/a plain/sub/same; ln -s ../a plain/sub/link; ln -s /nowhere plain/dangling

long=$(printf %0120d 0)
mkdir -p odd/$long/$long; echo deep > odd/$long/$long/$long; ln odd/$long/$long/$long odd/z-same
ln -s $long/$long odd/far; echo a > 'odd/with space'; echo b > odd/café; echo c > 'odd/back\slash'

truncate -s 3M holes/only holes/middle; echo x | dd of=holes/middle bs=1M seek=1 conv=notrunc
truncate -s 1M holes/end; echo end >> holes/end; cp --sparse=always holes/end holes/$long
for at in $(seq 0 59); do echo $at | dd of=holes/many bs=16K seek=$at conv=notrunc; done

echo f > linked/real/f; ln -s real linked/alias
mkdir special; mkfifo special/fifo; echo a > "special/two
lines"; echo b > "special/$(printf 'latin\351')"; : > special/before; : > special/after

find . -exec touch -h -d '2001-07-03 04:05:06.789 UTC' {} +
touch -d '1960-01-01 00:00:00.25 UTC' special/before; touch -d '2300-01-01 UTC' special/after
chmod 555 plain/locked plain/locked/inner; chmod 777 plain/open
"#;

/// Each writes the archive `$A`.
const TARS: &[&str] = &[
    "tar cf $A --format=v7 plain",
    "tar cf $A --format=ustar plain",
    "tar cf $A --format=oldgnu plain odd special",
    "tar cf $A --format=gnu plain odd special holes",
    "tar cf $A --format=pax plain odd special",
    "tar cf $A --format=pax --pax-option=comment=global,'note:=a\nb' odd",
    "tar cSf $A --format=gnu holes plain",
    "tar cSf $A --format=oldgnu holes",
    "tar cSf $A --format=pax --sparse-version=0.0 holes plain",
    "tar cSf $A --format=pax --sparse-version=0.1 holes plain",
    "tar cSf $A --format=pax holes plain",
    "tar cf $A -C plain .",
    "tar cf $A plain/sub/numbers plain/a plain/a",
    "tar cf $A -T /dev/null",
    "tar cf $A --label=volume plain",
    "tar cf $A --listed-incremental=$A.list plain",
    "tar cPf $A --transform=s,^,/,S plain",
    "tar cf $A --transform=s,plain/a,PK,S plain/a",
    "tar cf $A --transform=s,plain/a,BZh91,S plain/a",
    "tar cf $A linked/real/f linked/alias --transform=s,plain/a,linked/alias/a,S plain/a",
    "tar cf $A --transform='s,.*,x,S' plain/a plain/open linked/alias plain/mode400",
    "tar cf $A plain/a; tar rf $A --transform=s,mode700,a, plain/mode700",
    "tar c plain > $A; tar c odd >> $A",
    "tar czf $A plain",
    "tar c plain > $A.1; head -c 5000 $A.1 | gzip > $A; tail -c +5001 $A.1 | gzip >> $A",
    "tar czf $A plain; head -c 3000 /dev/zero >> $A",
    "tar cjf $A plain",
    "tar cJf $A plain",
    "tar cf $A --zstd plain",
];

const BAD_TARS: &[(&str, &str)] = &[
    (
        "tar c plain/sub/numbers | head -c 4096 > $A",
        "\"plain/sub/numbers\": the archive is truncated",
    ),
    ("tar c plain/sub/numbers | head -c 4096 | gzip > $A", "truncated"),
    ("tar cS --format=pax holes/many | head -c 8192 > $A", "truncated"),
    ("tar cz plain | head -c 3000 > $A", "truncated"),
    ("tar cz plain | head -c -4 > $A", "truncated"),
    ("tar cz plain | head -c -8 > $A; printf 12345678 >> $A", "damaged"),
    ("tar cJ plain | head -c -4 > $A", "xz failed"),
    ("tar cf $A plain/a plain/nothing; echo x | dd of=$A bs=1024 seek=1 conv=notrunc", "checksum"),
    ("tar cPf $A plain/../plain/a", "'..'"),
    ("tar cf $A plain/a plain/sub/same; tar --delete -f $A plain/a", "which is missing"),
    ("tar cf $A plain/sub --transform=s,plain/mode400,plain/sub, plain/mode400", "not empty"),
    ("tar cM -L 100 -f $A.1 -f $A plain/sub/numbers", "another volume"),
    ("seq 1000 | gzip > $A", "not a tar"),
    ("seq 1000 > $A", "not a tar"),
];

const ZIPS: &[&str] = &[
    "zip -ry $A plain odd",
    "zip -ry0 $A plain",
    "zip -ryX $A plain",
    "zip -ryD $A plain",
    "zip -ry -fz $A plain",
    "zip -r - plain/sub/numbers plain/locked | cat > $A",
    "zip -rk $A plain/sub/numbers plain/locked plain/mode400",
    "zip $A special/latin*",
    "zip -ry $A.1 plain; cat /bin/true $A.1 > $A; zip -A $A",
];

const BAD_ZIPS: &[(&str, &str)] = &[
    ("zip -ry - plain | head -c 3000 > $A", "truncated"),
    ("zip $A.1 plain/a; zip -0 $A.2 $A.1 plain/sub/numbers; head -c 3000 $A.2 > $A", "truncated"),
    ("zip -0 $A plain/sub/numbers; echo x | dd of=$A bs=1024 seek=1 conv=notrunc", "checksum"),
    ("zip -P word $A plain/a", "encrypted"),
    ("cd odd; zip $A ../plain/a", "'..'"),
];

/// Everything about a tree that the tools restore. A time of the last days was not restored.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let mut described = BTreeMap::new();
    let mut unseen = vec![root.to_owned()];
    while let Some(path) = unseen.pop() {
        let found = path.symlink_metadata().unwrap();
        let time =
            Some((found.mtime(), found.mtime_nsec())).filter(|it| (it.0 - now).abs() > 86400);
        let mut text = format!("{:o} {time:?} {:?}", found.mode(), path.read_link().ok());
        if found.is_dir() {
            unseen.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if found.is_file() {
            let mut hasher = DefaultHasher::new();
            fs::read(&path).unwrap().hash(&mut hasher);
            let is_sparse = found.blocks() * 512 < found.len() / 2;
            text +=
                &format!(" {} {:x} {} {is_sparse}", found.len(), hasher.finish(), found.nlink());
        }
        described.insert(path.strip_prefix(root).unwrap().to_owned(), text);
    }
    described
}

/// `tool` is a command that unpacks `$A` into the current directory.
fn compare(good: &[&str], bad: &[(&str, &str)], tool: &str) {
    let mut rig = Rig::start("none");
    let scratch = rig.site.scratch();
    let shell = |directory: &Path, archive: &Path, text: &str| {
        fs::create_dir_all(directory).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("umask 022; {text}")]).current_dir(directory);
        shell.env("A", archive).env("TZ", ZONE).env("LC_ALL", "C.UTF-8").output().unwrap()
    };
    let sources = scratch.join("sources");
    let made = shell(&sources, "".as_ref(), SOURCES);
    assert!(made.status.success(), "{made:?}");

    let mut wrong = Vec::new();
    let cases = good.iter().map(|&recipe| (recipe, None));
    let cases = cases.chain(bad.iter().map(|&(recipe, cause)| (recipe, Some(cause))));
    for (index, (recipe, cause)) in cases.enumerate() {
        let id = format!("t{index}");
        let archive = scratch.join(format!("{id}.archive"));
        let made = shell(&sources, &archive, &format!("{recipe}; chmod 644 $A"));
        assert!(made.status.success(), "{recipe}: {made:?}");
        let theirs = shell(&scratch.join(&id), &archive, tool);

        let mut file = File::new("out", Source::AgentPath(archive.display().to_string()));
        file.unpack = true;
        let mut task = task(&id, &["true"]);
        task.files.push(file);
        task.command.env.insert("TZ".into(), ZONE.into());
        rig.launch(task);
        let end = rig.end_of(&id);
        let failure = Some(end.message).filter(|_| end.reason == Some(Reason::FetchFailed));
        match (cause, theirs.status.success(), &failure) {
            (Some(cause), false, Some(why)) if why.contains(cause) => {}
            (None, true, None) => {
                let ours = describe(&rig.data_dir.join("sandboxes").join(&id).join("out"));
                let theirs = describe(&scratch.join(&id));
                let mut paths = ours.keys().chain(theirs.keys());
                if let Some(path) = paths.find(|&path| ours.get(path) != theirs.get(path)) {
                    let (ours, theirs) = (ours.get(path), theirs.get(path));
                    wrong.push(format!("{recipe}: {path:?} is {ours:?}, not {theirs:?}"));
                }
            }
            _ => wrong.push(format!("{recipe}: {failure:?}, and the tool: {theirs:?}")),
        }
    }
    // The read-only directories would keep any user but root from cleaning up.
    shell(&scratch, "".as_ref(), &format!("chmod -R u+w {}", rig.site.root().display()));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
#[ignore = "needs GNU tar, bzip2, xz and zstd"]
fn tar_archives_unpack_as_with_gnu_tar() {
    compare(TARS, BAD_TARS, "tar xf $A --no-same-owner --no-same-permissions");
}

#[test]
#[ignore = "needs zip and unzip"]
fn zip_archives_unpack_as_with_unzip() {
    compare(ZIPS, BAD_ZIPS, "unzip -o -P wrong $A");
}
