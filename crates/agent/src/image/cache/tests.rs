//! Which trees the cache keeps, over time and across restarts.

use super::*;
use crate::image::ImageConfig;

const MINUTE: Duration = Duration::from_secs(60);

fn open(dir: &Path, boot_id: &str, cache_size: u64) -> Arc<Cache> {
    let settings = ImageSettings { cache_size, keep_for: 60 * MINUTE, ..ImageSettings::default() };
    Cache::open(dir, settings, 0, boot_id.into()).unwrap()
}

/// Adds an image with one layer of 10 MiB for each letter of its name. Returns its tree's name.
fn add(cache: &Cache, image: &str) -> String {
    let mut top: Option<Arc<Tree>> = None;
    for layer in image.chars().map(String::from) {
        let recipe =
            Recipe { parent: top.as_ref().map(|it| it.name.clone()), origin: String::new(), layer };
        top = Some(match cache.find(recipe, &Progress::default()).unwrap() {
            Lookup::Found(tree) => tree,
            Lookup::Missing(claim) => {
                fs::create_dir_all(claim.dir.root()).unwrap();
                claim.finish(10 * MIB).unwrap()
            }
        });
    }
    let record = GrantRecord {
        principal: "alice".into(),
        reference: image.into(),
        digest: image.into(),
        config: ImageConfig::default(),
    };
    cache.grant(image.into(), &top.unwrap(), record).unwrap().tree.clone()
}

/// The images, and the number of trees on disk.
fn kept(cache: &Cache) -> (String, usize) {
    let images = BTreeSet::from_iter(cache.index().grants.keys().cloned());
    (Vec::from_iter(images).join(" "), fs::read_dir(&cache.trees_dir).unwrap().count())
}

/// A tree is not evicted while it is being synced.
fn sweep(cache: &Arc<Cache>, after: Duration) {
    cache.sweep(SystemTime::now() + after);
    while cache.index().is_syncing {
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn the_least_recently_used_go_for_space_and_the_rest_by_age_unless_in_use() {
    let dir = tempfile::tempdir().unwrap();
    let cache = open(dir.path(), "boot", 45 * MIB);
    let [running, ..] = ["ab", "ac", "de", "f"].map(|image| add(&cache, image));
    cache.get("ac");
    sweep(&cache, 2 * MINUTE);
    assert_eq!(kept(&cache).1, 6, "the trees of live tasks are not known yet");

    cache.set_in_use([running].into());
    sweep(&cache, Duration::ZERO);
    assert_eq!(kept(&cache).1, 6, "all have been used in the last minute");
    sweep(&cache, 2 * MINUTE);
    assert_eq!(kept(&cache), ("ab ac f".into(), 4));
    sweep(&cache, 61 * MINUTE);
    assert_eq!(kept(&cache), ("ab".into(), 2));
}

#[test]
fn a_restart_keeps_complete_trees_and_a_reboot_only_synced_ones() {
    let dir = tempfile::tempdir().unwrap();
    let cache = open(dir.path(), "boot", u64::MAX);
    add(&cache, "a");
    sweep(&cache, Duration::ZERO);
    add(&cache, "ab");
    fs::create_dir_all(cache.trees_dir.join("cut-short/root")).unwrap();

    assert_eq!(kept(&open(dir.path(), "boot", u64::MAX)).0, "a ab");
    let rebooted = open(dir.path(), "other boot", u64::MAX);
    sweep(&rebooted, Duration::ZERO);
    assert_eq!(kept(&rebooted), ("a".into(), 1));
}

#[test]
fn a_principal_whose_tasks_hold_half_of_the_cache_gets_no_further_image() {
    let dir = tempfile::tempdir().unwrap();
    let cache = open(dir.path(), "boot", 70 * MIB);
    let trees = ["ab", "ac", "d"].map(|image| add(&cache, image));
    cache.set_in_use(trees[..2].iter().cloned().collect());
    assert!(cache.check_share("alice").is_ok(), "the common layer counts once");
    cache.set_in_use(trees.into());
    assert!(cache.check_share("alice").unwrap_err().message.contains("40MiB of images"));
    assert!(cache.check_share("bob").is_ok());
}
